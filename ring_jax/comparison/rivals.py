"""What `methods` builds each rival from. What one indexes or trains is kept on disk, and shared with the others."""

import dataclasses
import functools
import hashlib
import json
import pathlib
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from ring_jax.answering.library import Library
from ring_jax.comparison.methods import METHODS
from ring_jax.comparison.parts import adapters, joint, retrieval, translator, tuning
from ring_jax.comparison.parts.indexes import Hit, Hits, Index
from ring_jax.comparison.parts.marginal import Marginalising
from ring_jax.comparison.parts.method import Method
from ring_jax.comparison.parts.parametric import Adapting, Helpers, PassageAdapters
from ring_jax.comparison.parts.picking import Picking
from ring_jax.comparison.parts.readers import Prompted, Quoting, Recalling
from ring_jax.comparison.parts.retrieval import Retriever
from ring_jax.comparison.settings import Comparison, Tuning
from ring_jax.corpus.records import Question, Unit
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.data.batch import Layout
from ring_jax.data.streams import Streams
from ring_jax.errors import require
from ring_jax.files.storage import write_atomically
from ring_jax.model.base import Base
from ring_jax.model.decoder import Decoder
from ring_jax.parallel.sharding import replicated
from ring_jax.run.folder import RunFolder
from ring_jax.settings.training import Checkpointing
from ring_jax.training.embedder import Encoder
from ring_jax.training.events import seconds_trained
from ring_jax.training.step import Stage


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=dataclasses.asdict).encode()).hexdigest()[:16]


@functools.cache
def code_version() -> str:
    """A checkout changes without its version number, so this is a digest of the source."""
    files = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    return digest(*(file.read_text(encoding="utf-8") for file in files))


@dataclasses.dataclass(frozen=True, repr=False)
class Rivals:
    """`rivals[name]` is a `Method`. The first use of one may build an index or train."""

    ring: Method
    base: Prompted
    streams: Streams
    """Of the run's own units, and the training questions."""
    passages: Prepared
    """What is retrieved."""
    layout: Layout
    settings: Comparison
    helpers: Helpers
    checkpointing: Checkpointing
    store: pathlib.Path
    identity: str
    """Of the base model, the teacher and the run's own settings."""
    gold: Sequence[Question] = ()

    def __getitem__(self, name: str) -> Method:
        require(name in METHODS, f"There is no method {name!r}. There are: {', '.join(METHODS)}.")
        return METHODS[name].build(self)

    @property
    def library(self) -> Library:
        assert isinstance(self.ring.reader, Recalling)
        return self.ring.reader.library

    def inputs_of(self, name: str) -> list[Any]:
        """What a method's answers depend on, beside the questions and the run's weights."""
        return [code_version(), self.identity, self.streams.data.units.checksum, METHODS[name].depends_on(self)]

    def retrieval_inputs(self, without: Sequence[str] = ()) -> list[Any]:
        used = {key: value for key, value in vars(self.settings.retrieval).items() if key not in without}
        models = [used[key] for key in ("encoder", "reranker") if key in used and pathlib.Path(used[key]).is_dir()]
        return [self.passages.units.checksum, used, [Base.fetch(one).checksum for one in models]]

    def tuning_inputs(self, *, low_rank: bool) -> list[Any]:
        data = self.streams.data
        return [self.identity, data.units.checksum, data.report["checksum"], self._tuning(low_rank)]

    def prompted(self) -> Method:
        return self._method(self.base)

    def _with_reader(self) -> tuple[Recalling, int]:
        """RING, and the size of its reader."""
        own = self.ring.reader
        assert isinstance(own, Recalling)
        require(
            own.recipe.HAS_PRIMER,
            "This needs a run of the default recipe. One of the paper's recipe has no reader.",
        )
        return own, sum(leaf.nbytes for leaf in jax.tree.leaves(own.library.memories[0].adapter))

    def reading(self) -> Method:
        """The run's own reader if it has one, so that only the finding differs; or else the base model."""
        own = self.ring.reader
        return self.quoting() if isinstance(own, Recalling) and own.recipe.HAS_PRIMER else self.prompted()

    def quoting(self) -> Method:
        own, size = self._with_reader()
        return self._method(Quoting(own.library, own.search, self.base), size=size)

    def picking(self) -> Method:
        (own, size), data = self._with_reader(), self.streams.data
        index = self._index(data, as_finder=True)
        return self._method(Picking.of(own, index, data.catalog), index.seconds, size + index.stored_bytes)

    def oracle(self) -> Method:
        return dataclasses.replace(self.reading(), finder=self._oracle)

    def with_bm25(self, method: Method) -> Method:
        return self._with(self._bm25(self.settings.retrieval.k), method)

    def dense(self, query_prompt: str | None = None) -> Method:
        write = functools.partial(self._write, query_prompt) if query_prompt else None
        return self._with(self._dense(self.settings.retrieval.k, write=write), self.reading())

    def hybrid(self) -> Method:
        return self._with(self._dense(self.settings.retrieval.k, bm25=self._index(self.passages)), self.reading())

    def hyde(self) -> Method:
        return self.dense(retrieval.HYDE)

    def rewriting(self) -> Method:
        return self.dense(retrieval.REWRITE)

    def reranked(self) -> Method:
        reranker = Encoder.load(self.settings.retrieval.reranker, self.layout.mesh)
        return self._with(self._dense(self.settings.retrieval.reranked, reranker=reranker), self.reading())

    def _folder(self, name: str, *inputs: Any) -> pathlib.Path:
        return self.store / f"{name}-{digest(code_version(), *inputs)}"

    def _method(self, reader: Any, seconds: float | None = 0.0, size: int = 0) -> Method:
        return Method(self.base.chat, reader, None, seconds, size)

    def _with(self, retriever: Retriever, method: Method) -> Method:
        seconds = None if method.training_seconds is None else method.training_seconds + retriever.seconds
        return Method(method.chat, method.reader, retriever, seconds, method.stored_bytes + retriever.stored_bytes)

    def _index(
        self, data: Prepared, encoder: Encoder | None = None, prefix: str = "", as_finder: bool = False
    ) -> Index:
        which = encoder and (encoder.name, encoder.version)
        folder = self._folder("dense" if encoder else "bm25", data.units.checksum, which, prefix, as_finder)
        if (folder / "index.json").exists():
            return Index(folder)
        return Index.build(folder, data.units, encoder, prefix, as_finder=as_finder)

    def _bm25(self, k: int) -> Retriever:
        return Retriever(self._index(self.passages), k, self.settings.retrieval)

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return Encoder.load(self.settings.retrieval.encoder, self.layout.mesh)

    def _dense(self, k: int, **more: Any) -> Retriever:
        settings, encoder = self.settings.retrieval, self._encoder
        return Retriever(self._index(self.passages, encoder, settings.passage_prefix), k, settings, encoder, **more)

    def _write(self, prompt: str, questions: Sequence[str]) -> list[str]:
        writer = dataclasses.replace(self.base, limit=self.settings.retrieval.query_tokens)
        return [answer.answer for answer in writer.read([*map(prompt.format, questions)], [[]] * len(questions))]

    @functools.cached_property
    def gold_units(self) -> dict[Question, Unit]:
        units = retrieval.gold_units(self._index(self.streams.data), self.gold) if self.gold else []
        return dict(zip(self.gold, units, strict=True))

    def _oracle(self, questions: Sequence[str]) -> list[Hits]:
        by_text = {one.question: one for one in self.gold}
        require(by_text.keys() >= set(questions), "The oracle answers only the `questions` that it was given.")
        whole = list(questions) == [one.question for one in self.gold]  # Two of them may have the same words.
        return [[Hit(self.gold_units[one])] for one in (self.gold if whole else map(by_text.__getitem__, questions))]

    def _train(self, name: str, model: Decoder, stages: list[Stage], *settings: Any) -> tuple[float, int]:
        folder = RunFolder.at(self._folder(name, self.identity, *settings))
        size = tuning.train(model, stages, folder, self.checkpointing)
        return seconds_trained(folder.logs) or 0.0, size

    def marginal(self, *, by_token: bool) -> Method:
        settings, base, name = self.settings.marginal, self.base, "rag-token" if by_token else "rag-sequence"
        retriever, cost = self._dense(settings.k), (0.0, 0)
        if settings.steps:
            model, stage = joint.joint_stage(base.model, self.streams, retriever, settings, by_token=by_token)
            inputs = dataclasses.replace(settings, thorough=True), retriever.index.folder.name
            seconds, size = self._train(
                name, model, [stage], *inputs, retriever.settings.query_prefix, self.streams.data.report["checksum"]
            )
            assert retriever.encoder
            encoder = dataclasses.replace(retriever.encoder, network=getattr(model, joint.QUERY_ENCODER))
            delattr(model, joint.QUERY_ENCODER)
            # It has learned when to stop with no bonus, which would keep it copying.
            base = dataclasses.replace(base, model=model, copy_bonus=self.settings.retrieval.copy_bonus or 0.0)
            retriever = dataclasses.replace(retriever, encoder=encoder)
            cost = seconds, size - encoder.stored_bytes  # The retriever counts its encoder.
        return self._with(retriever, self._method(Marginalising(base, settings, by_token), *cost))

    def _tuning(self, low_rank: bool) -> Tuning:
        """Without the other method's settings, so that a change in those does not train this one again."""
        others: dict[str, Any] = {"lora_learning_rate": 0, "rank": 1, "alpha": 0}
        own = dataclasses.replace(self.settings.tuning, **({"full_learning_rate": 0} if low_rank else others))
        if own.minutes or None not in (own.cpt_epochs, own.qa_epochs):
            return own
        if own.least_steps is None and (seconds := self.ring.training_seconds):
            return dataclasses.replace(own, minutes=seconds / 60)
        cpt, qa = (usual if x is None else x for x, usual in ((own.cpt_epochs, 12), (own.qa_epochs, 2)))
        return dataclasses.replace(own, cpt_epochs=cpt, qa_epochs=qa)  # A run that was shared has no logs.

    def tuned(self, *, low_rank: bool) -> Method:
        settings = self._tuning(low_rank)
        name, rank = ("lora", settings.rank) if low_rank else ("full", None)
        rate = settings.rate(self.base.model.arch.embed, low_rank=low_rank)
        model, trains = tuning.trainable_copy(self.base.model, rank, settings.alpha, self.streams.seed)

        def timed_steps(share: float) -> int:
            """The pace is kept, so that a resumed training, and one at another rate, have the same steps."""
            assert settings.minutes
            file = epath.Path(self._folder("pace", self.identity, rank, str(self.layout.mesh.devices)))
            if not file.exists():
                write_atomically(file, json.dumps(tuning.pace(model, trains, self.layout)))
            return tuning.Pace(*json.loads(file.read_text())).steps_in(60 * settings.minutes * share)

        stages = tuning.stages(self.streams, self.layout, trains, rate, settings, timed_steps)
        cost = self._train(name, model, stages, self.tuning_inputs(low_rank=low_rank))
        return self._method(dataclasses.replace(self.base, model=model), *cost)

    @functools.cached_property
    def _adapters(self) -> PassageAdapters:
        settings = self.settings.parametric
        folder = self._folder("adapters", self.identity, dataclasses.replace(settings, k=1))
        return PassageAdapters(folder, self.base, settings, self.helpers, self.streams.seed)

    def _adapter_seconds(self, units: Sequence[Unit]) -> float:
        self._adapters.train(units)
        return sum(self._adapters.about(unit)["seconds"] for unit in units)

    def parametric(self, *, in_prompt: bool) -> Method:
        own, units = self._adapters, self.passages.units
        seconds, size = self._adapter_seconds(units), sum(own.file(unit).stat().st_size for unit in units)
        reader = Adapting(self.base, own, adapters.summed, own.scale, in_prompt)
        return self._with(self._bm25(self.settings.parametric.k), self._method(reader, seconds, size))

    def translated(self, *, in_prompt: bool) -> Method:
        settings, teacher, base = self.settings.translation, self._adapters, self.base
        chosen = np.random.default_rng(self.streams.seed).permutation(len(self.passages.units))[: settings.passages]
        units = [self.passages.units[number] for number in chosen.tolist()]
        teaching, began = self._adapter_seconds(units), time.perf_counter()
        if settings.solved:
            states = [translator.last_state(base.model, base.chat, unit) for unit in units]
            network = replicated(translator.Solved.of(states, teacher(units), settings.width), self.layout.mesh)
            seconds, size = time.perf_counter() - began, sum(leaf.nbytes for leaf in jax.tree.leaves(network))
        else:
            model, stage = translator.translator_stage(teacher, units, settings, self.streams.seed)
            inputs = dataclasses.replace(settings, merge="sum_updates"), teacher.folder.name
            seconds, size = self._train("translator", model, [stage], *inputs, self.passages.units.checksum)
            network = getattr(model, translator.TRANSLATOR)

        def write(units: Sequence[Unit]) -> list[adapters.Factors]:
            return [translator.translate(network, translator.last_state(base.model, base.chat, x)) for x in units]

        merge = adapters.summed if settings.merge == "sum_updates" else adapters.averaged
        reader = Adapting(base, write, merge, teacher.scale if settings.scaled or settings.solved else 1.0, in_prompt)
        return self._with(self._bm25(self.settings.parametric.k), self._method(reader, teaching + seconds, size))
