"""Sets a run's rivals up on its own base model, units and settings."""

import contextlib
import dataclasses
import pathlib
from collections.abc import Sequence
from typing import Any

import jax
from etils import epath

from ring_jax import loading
from ring_jax.comparison.parts.method import Method
from ring_jax.comparison.parts.parametric import PAIRS, Helpers
from ring_jax.comparison.parts.readers import Prompted, Recalling
from ring_jax.comparison.rivals import Rivals, digest
from ring_jax.comparison.settings import Comparison
from ring_jax.console import say, warn
from ring_jax.corpus.questions.synthesis import synthesise
from ring_jax.corpus.readers import read_gold
from ring_jax.corpus.records import Question, Triple, Unit
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.data.batch import Layout
from ring_jax.data.streams import Streams
from ring_jax.errors import require
from ring_jax.files.storage import is_remote
from ring_jax.model.base import Base
from ring_jax.parallel.devices import place
from ring_jax.recipes import recipe_of
from ring_jax.recipes.sizes import CorpusSize, corpus_tokens, for_whole_units
from ring_jax.ring import Ring
from ring_jax.run import checkpoints, corpora, lease
from ring_jax.settings import Settings
from ring_jax.settings.bindings import SECTIONS, read_bindings
from ring_jax.settings.data import Teacher
from ring_jax.settings.structuring import structured
from ring_jax.settings.training import CPT
from ring_jax.training import preparing
from ring_jax.training.events import seconds_trained

_OWN_SECTIONS = {field.name.capitalize(): ("comparison", field.name) for field in dataclasses.fields(Comparison)}
_OF_RIVALS, _OF_RUN = ("data", "teacher", "checkpointing"), ("search", "hardware", "judge")


@dataclasses.dataclass(frozen=True)
class Request:
    """What was asked for, read and checked before any model is loaded."""

    out: pathlib.Path
    corpus: epath.PathLike
    train_questions: epath.PathLike | None
    checksums: dict[str, str | None]
    changes: dict[str, Any]
    comparison: Comparison
    gold: list[Question]

    @classmethod
    def read(
        cls,
        out: epath.PathLike,
        corpus: epath.PathLike,
        questions: epath.PathLike | None,
        train_questions: epath.PathLike | None,
        gin_files: Sequence[epath.PathLike],
        gin_params: Sequence[str],
    ) -> "Request":
        require(not is_remote(out), "A comparison's --out must be a local folder. Copy it to the bucket afterwards.")
        changes = read_bindings(gin_files, gin_params, SECTIONS | _OWN_SECTIONS).changes
        comparison = structured(Comparison, changes.pop("comparison", {}))
        if ignored := sorted(changes.keys() - {*_OF_RIVALS, *_OF_RUN}):
            warn(f"A comparison takes these settings from the run, and ignores their bindings: {', '.join(ignored)}.")
        gold = read_gold(questions, Settings.from_dict(changes).data.fields) if questions else []
        folder = pathlib.Path(out).expanduser().resolve()
        require(
            not folder.exists() or (folder.is_dir() and ((folder / "store").is_dir() or not any(folder.iterdir()))),
            f"{out} already holds something that is not a comparison. Choose a new or empty folder as --out.",
        )
        checksums = preparing.checksums(folder, corpus=corpus, questions=train_questions)
        return cls(folder, corpus, train_questions, checksums, changes, comparison, gold)

    def writing(self) -> contextlib.AbstractContextManager[None]:
        return lease.writing(epath.Path(self.out / "store" / "writer.lock"))


def rivals(
    run: epath.PathLike,
    corpus: epath.PathLike,
    out: epath.PathLike,
    *,
    questions: epath.PathLike | None = None,
    train_questions: epath.PathLike | None = None,
    base: epath.PathLike | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
) -> Rivals:
    """The methods of `ring compare`, to be asked one by one: `rivals(...)["rag-dense"].ask("...")`.

    Args:
        out: where indexes and trained weights are kept.
        questions: with their answers. Only the oracle needs them.
        train_questions: for the methods that train. They use rule-made probes too.
    """
    request = Request.read(out, corpus, questions, train_questions, gin_files, gin_params)
    ring = loading.opened(run, None, base, request.changes)
    with request.writing():
        return rivals_of(ring, request, base)


def rivals_of(ring: Ring, request: Request, moved_base: epath.PathLike | None) -> Rivals:
    require(jax.process_count() == 1, "A comparison runs on one host. Start it on a single machine.")
    base, store = loading.stored_base(ring.folder, moved_base), request.out / "store"
    retrieval, corpus = request.comparison.retrieval, request.corpus
    changes = {name: one for name, one in request.changes.items() if name in _OF_RIVALS}
    # A run from elsewhere must not choose where this corpus is sent, so its teacher is not inherited.
    settings = dataclasses.replace(ring.settings, teacher=Teacher()).updated(changes)

    def prepared(settings: Settings, questions: epath.PathLike | None) -> Prepared:
        files = request.checksums, epath.Path(corpus).name, bool(questions)  # The name can be in a document's id.
        key = digest(files, settings.data, settings.teacher, ring.folder.manifest.base)
        if (store / f"data-{key}" / "report.json").exists():
            return Prepared(store / f"data-{key}")
        return preparing.prepare(corpus, store / f"data-{key}", questions=questions, base=base, settings=settings)

    data = passages = prepared(settings, request.train_questions)
    if retrieval.sentences:
        recut = settings.updated({"data": {"sentences_per_unit": retrieval.sentences}})
        passages = prepared(dataclasses.replace(recut, teacher=Teacher()), None)
    _warn_if_unfair(ring, data, request.gold)

    memory = ring.memories[0]
    # One limit, searched or not: a longer answer is likelier to hold the gold one.
    search = dataclasses.replace(settings.search, max_general_tokens=settings.search.max_answer_tokens)
    bonus = search.copy_bonus if retrieval.copy_bonus is None else retrieval.copy_bonus
    reading = Prompted(memory.model, memory.chat, memory.batch, search.max_answer_tokens, bonus)
    # Rows of pieces are too short for the whole units that the rivals train on.
    size = CorpusSize(corpus_tokens(data), memory.shape.longest_block, len(memory.chat.opening))
    given = settings.cpt if "sft" in recipe_of(settings).PACKED else CPT()
    cpt = for_whole_units(given, settings, memory.model.arch, size, memory.model.execution)
    device_tokens = place(settings.hardware, settings.experts).device_tokens
    assert cpt.rows and cpt.length
    return Rivals(
        ring=Method(memory.chat, Recalling(ring.library, search, reading, ring.recipe), None, *_cost(ring)),
        base=reading,
        streams=Streams(data, memory.chat, memory.shape, 1, settings.seed),
        passages=passages,
        layout=Layout(cpt.rows, cpt.length, memory.model.execution.mesh, device_tokens, tuple(memory.chat.opening)),
        settings=request.comparison,
        helpers=_helpers(settings, base, epath.Path(store / "teacher")),
        checkpointing=settings.checkpointing,
        store=store,
        identity=digest(
            ring.folder.manifest.base, settings.teacher, settings.seed, settings.experts, cpt.rows, cpt.length
        ),
        gold=request.gold,
    )


def _warn_if_unfair(ring: Ring, data: Prepared, gold: Sequence[Question]) -> None:
    catalog = ring.library.catalog
    if foreign := sum(catalog.source(unit) is None for unit in data.units):
        warn(f"{foreign:,} of the corpus's {len(data.units):,} units are not in the run, so RING cannot recall them.")
    if (more := ring.library.shape.units - (len(data.units) - foreign)) > 0:
        warn(f"The run holds {more:,} units that --corpus lacks. Give the rivals all of its documents.")
    for who, its in (("The run was", catalog), ("The rivals that train are", data.catalog)):
        if seen := sum(its.trained_on(question.question) for question in gold):
            warn(f"{who} trained on {seen} of the {len(gold)} questions. That flatters the result.")


def _cost(ring: Ring) -> tuple[float | None, int]:
    """Its training time is known only while it has its logs."""
    folder, manifest = ring.folder, ring.folder.manifest
    times = [seconds_trained(store.folder.logs) for store in corpora.stores(folder, manifest)]
    learned = [(checkpoints.learned(memory.model), memory.address_table, memory.adapter) for memory in ring.memories]
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(learned))
    size += sum(corpora.catalog_file(folder, one["catalog"]).stat().length for one in manifest.corpora.values())
    return None if None in times else sum(filter(None, times)), size


def _helpers(settings: Settings, base: Base, cache: epath.Path) -> Helpers:
    generate = preparing.teacher_model(settings, base, cache)
    if generate is None:
        return Helpers()

    def ask(units: Sequence[Unit]) -> list[Triple]:
        return list(synthesise(units, range(len(units)), generate, questions_per_unit=PAIRS, announce=say))

    return Helpers(generate if settings.teacher.endpoint else None, ask)
