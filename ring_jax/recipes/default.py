"""The default recipe.

CPT writes each piece of each unit into a Knowledge Expert, at a learned address. SFT and RL go on from a primer, and
train the search gates, the keys and the answer adapter. It answers through `answering/pipeline.py`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ring_jax.answering import find, pipeline, routing, warming
from ring_jax.corpus.records import Instruction
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.corpus.text.markup import TAG_TOKENS
from ring_jax.data.chat import Chat
from ring_jax.data.directory import Directory
from ring_jax.data.key_table import KeyTable
from ring_jax.data.shape import UnitShape
from ring_jax.data.streams import Streams
from ring_jax.errors import require
from ring_jax.model import costs
from ring_jax.model.address_table import table_of, zeros_for
from ring_jax.model.config import Architecture, Execution
from ring_jax.parallel import hosts
from ring_jax.parallel.sharding import batch_shards, round_up
from ring_jax.priming.making import Primers
from ring_jax.recipes import sizes
from ring_jax.recipes.protocol import Work
from ring_jax.recipes.sizes import CorpusSize, filled
from ring_jax.run import corpora
from ring_jax.run.primer import Primer
from ring_jax.settings import Settings
from ring_jax.settings.experts import Experts
from ring_jax.settings.training import CPT
from ring_jax.training import memorising
from ring_jax.training.activations import cache_tokens
from ring_jax.training.adapter_stages import AdapterStages, search_counts
from ring_jax.training.embedder import Encoder
from ring_jax.training.keys import embedder_for, key_table
from ring_jax.training.step import Objective, Stage

HAS_PRIMER, HAS_SINGLE_PASS, PACKED = True, False, ("cpt",)
_LAYER_SHARE, _EPOCHS = 1 / 8, 6
_FEWEST_TOKENS_AN_EXPERT = 2**15
_FEWEST_STEPS, _FEWEST_REPAIR_STEPS = 40, 60
_ROW, _MOST_ROWS, _ROW_FILL = 256, 256, 0.98
_RELATIVE_RATE = 0.025
"""Of the experts, to the root mean square of the weights that they start from."""
_LESSON_TOKENS, _SEARCH_TOKENS = 450, 10
"""What a passage with its questions costs to train on, and a query, in forward passes of one token."""

answers, passages, warm, explain = pipeline.answers, pipeline.passages, warming.warm, routing.trace_recital


def resolved(settings: Settings) -> Settings:
    return settings.updated(
        {
            "experts": {"layer_share": settings.experts.layer_share or _LAYER_SHARE, "gated": False},
            "cpt": {"epochs": _EPOCHS if settings.cpt.epochs is None else settings.cpt.epochs},
            "search": {"width": settings.search.width or find.WIDTH},
        }
    )


def experts_for(settings: Settings, arch: Architecture, tokens: int) -> Experts:
    """As many as the corpus needs. A large count is rounded up, by at most an eighth, so that devices share it."""
    experts, each = settings.experts, settings.addressing.parameters_per_token
    if not each:
        return experts
    capacity = costs.expert_parameters(arch, dataclasses.replace(experts, count=1), CPT.trains) / each
    needed = math.ceil(tokens / max(capacity, _FEWEST_TOKENS_AN_EXPERT))
    return dataclasses.replace(
        experts, count=max(experts.count, round_up(needed, 1 << max(needed.bit_length() - 4, 0)))
    )


def directory(data: Prepared, chat: Chat, settings: Settings, arch: Architecture) -> Directory | None:
    addressing = settings.addressing
    return Directory.plan(
        data, chat, settings.experts.count, addressing.piece_tokens, min(addressing.width, arch.embed)
    )


def unit_shape(data: Prepared, chat: Chat, directory: Directory | None) -> UnitShape:
    assert directory is not None
    return UnitShape(len(directory.lengths), 0, 0, int(directory.lengths.max()) + TAG_TOKENS // 2)


def with_shapes(settings: Settings, arch: Architecture, size: CorpusSize, execution: Execution) -> Settings:
    """Pieces are short, and each expert needs rows of its own."""
    cpt, count, shards = settings.cpt, settings.experts.count, batch_shards(execution.mesh)
    length = cpt.length or max(_ROW, 0 if execution.attention == "xla" else size.step_tokens // max(shards, _MOST_ROWS))
    needed = settings.addressing.piece_tokens + 1
    require(length >= needed, f"CPT.length must be at least {needed}, to hold a piece.")
    rows = round_up(cpt.rows or round_up(max(size.step_tokens // length, 2 * count), shards), count)
    cpt = filled(dataclasses.replace(cpt, length=length, rows=rows), learning_rate=sizes.usual_rate(arch))
    return dataclasses.replace(settings, cpt=cpt)


def with_steps(settings: Settings, streams: Streams, general: Sequence[Instruction]) -> Settings:
    addressing, reading, parts = settings.addressing, settings.reading, streams.reciting()
    each = sizes.examples_per_step(settings.cpt, parts[0], 1, _ROW_FILL) / len(parts)
    steps = math.ceil((settings.cpt.epochs or 0) * max(part.epoch for part in parts) / each)
    cpt = filled(settings.cpt, steps=max(steps, _FEWEST_STEPS))
    if addressing.repair_steps is None:
        addressing = dataclasses.replace(
            addressing, repair_steps=max(_FEWEST_REPAIR_STEPS, cpt.steps // 3) if cpt.steps else 0
        )

    course = streams.course(reading.questions if reading.enabled else 0)
    steps = math.ceil(reading.epochs * len(course.sittings) / reading.cases) if reading.steps is None else reading.steps
    reading = dataclasses.replace(reading, steps=steps if course.lessons else 0)
    searches = sum(search_counts(streams, addressing)) if addressing.embedder else 0
    sft = filled(settings.sft, steps=max(math.ceil(searches / addressing.questions), reading.steps or 0))
    steps = round_up(math.ceil(reading.rl_epochs * len(course.lessons) / reading.rl_questions), reading.minibatches)
    rl = filled(settings.rl, steps=steps) if course.lessons and sft.steps else dataclasses.replace(settings.rl, steps=0)
    return dataclasses.replace(settings, cpt=cpt, sft=sft, rl=rl, addressing=addressing, reading=reading)


def objective(settings: Settings, stage: str) -> Objective:
    return memorising.objective(settings.cpt, settings.addressing)


def step_flops(settings: Settings, arch: Architecture, stage: str, streams: Streams | None) -> int:
    cpt, reading, addressing = settings.cpt, settings.reading, settings.addressing
    if stage == "cpt":
        assert cpt.rows and cpt.length
        unused = arch.vocab - len(streams.directory.vocabulary) if streams and streams.directory else 0
        each = costs.update_flops(arch, settings.experts, cpt.length, cpt.trains) - 4 * arch.embed * unused
        return cpt.rows * cpt.length * each
    lessons = (
        2 * reading.rl_questions if stage == "rl" else reading.cases * (reading.steps or 0) / (settings.sft.steps or 1)
    )
    searches = addressing.questions if addressing.embedder and stage == "sft" else 0
    return int((lessons * _LESSON_TOKENS + searches * _SEARCH_TOKENS) * costs.forward_flops(arch, 0))


class _Stages:
    def __init__(self, work: Work) -> None:
        assert work.streams.directory is not None
        self._work, self._model, self._primer = work, work.model, _primer(work)
        self._model.address_table = work.streams.directory.address_table(work.model.arch, work.placement.execution.mesh)
        self._start_from_the_primer()

    def _start_from_the_primer(self) -> None:
        model, units = self._model, len(self._work.streams.data.units)
        model.adapter, model.encoder = self._primer.adapter(model), self._primer.encoder(model)
        if model.encoder is not None:
            like = table_of(units, model.encoder.token_vectors.shape[1], model.execution.mesh)
            model.key_shifts = nnx.Param(zeros_for(like))

    def adjusted(self, settings: Settings) -> Settings:
        size = float(jnp.sqrt(jnp.mean(self._model.upper.mlp.up[...].astype(jnp.float32) ** 2)))
        settings = dataclasses.replace(settings, cpt=filled(settings.cpt, learning_rate=_RELATIVE_RATE * size))
        return settings if self._model.adapter is not None else settings.updated({"reading": {"questions": 0}})

    def begin(self) -> None:
        assert self._model.address_table is not None
        self._start_from_the_primer()
        addresses = self._model.address_table.addresses
        addresses.set_raw_value(zeros_for(addresses.get_value()))

    def builders(self, filled: Settings) -> dict[str, Callable[[], Stage]]:
        work, model = self._work, self._model
        given = filled.sft, filled.rl, filled.addressing, filled.reading
        later = AdapterStages(work.streams, *given, work.judge, model.adapter is not None)
        room = cache_tokens(filled.hardware, model), filled.hardware.input_workers
        return {
            "cpt": lambda: memorising.stage(work.streams, filled.cpt, filled.addressing, work.placement, *room),
            "sft": lambda: later.sft(self._table, self._embedder),
            "rl": lambda: later.rl(self._table),
        }

    @functools.cached_property
    def _embedder(self) -> Encoder | None:
        return Encoder.load(self._primer.embedder, self._model.execution.mesh) if self._primer.embedder else None

    @functools.cached_property
    def _table(self) -> KeyTable:
        """It is made once CPT has finished, so that the first step does not wait for it."""
        folder, parent = self._work.folder, self._work.keyed_as
        if not hosts.on_primary(folder.keys_file.exists):
            if parent and parent.keys_file.exists():
                table = KeyTable.load(parent.keys_file)
            else:
                table = key_table(self._work.streams.data.units, self._embedder)
            hosts.on_primary(lambda: table.save(folder.keys_file))
        hosts.on_primary(lambda: corpora.summed(folder, folder.manifest).write(folder.manifest_file))
        return KeyTable.load(folder.keys_file)

    def trained(self) -> dict[str, Any]:
        model, table = self._model, self._table
        return {
            "address_table": model.address_table,
            "directory": self._work.streams.directory,
            "table": table if model.key_shifts is None else table.shifted(hosts.to_numpy(model.key_shifts[...])),
            "primer": self._primer,
            "encoder": model.encoder,
            "adapter": model.adapter,
        }


stages = _Stages


def _primer(work: Work) -> Primer:
    """A run keeps a copy of the one that it starts from."""
    folder, streams = work.folder, work.streams
    if hosts.on_primary(lambda: folder.manifest_file.exists() and Primer.exists(folder.primer)):
        return Primer.load(folder.primer)
    scratch = folder.root / "priming" if jax.process_count() > 1 else None  # Hosts share no cache.
    primers = Primers(work.base, work.model, streams.chat, work.settings)
    primer = primers.for_a_run(embedder_for(work.settings.addressing, streams.data.units), work.primer, scratch)
    hosts.on_primary(lambda: primer.save(folder.primer))
    return primer
