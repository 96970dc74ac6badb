"""The paper's recipe.

CPT writes the units into the experts under Dual Causal Attention. SFT teaches routers and search gates to spell a
unit out and then answer, and RL rewards that. It answers in such a single pass, or by a beam search over openings.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ring_jax.answering import routing
from ring_jax.answering.library import Library
from ring_jax.answering.paper import beam_search, single_pass
from ring_jax.answering.records import Answer, Query, Watch
from ring_jax.answering.routing_picture import RoutingPicture
from ring_jax.corpus.records import Instruction
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.corpus.store.shards import Records, is_written, write_records
from ring_jax.corpus.text.markup import TAG_TOKENS
from ring_jax.data.chat import Chat
from ring_jax.data.directory import Directory
from ring_jax.data.shape import UnitShape
from ring_jax.data.streams import Stream, Streams
from ring_jax.errors import require
from ring_jax.model import costs
from ring_jax.model.config import Architecture, Execution
from ring_jax.model.experts import Routing
from ring_jax.parallel import hosts
from ring_jax.parallel.sharding import batch_shards, round_up
from ring_jax.recipes import sizes
from ring_jax.recipes.protocol import Work
from ring_jax.recipes.sizes import CorpusSize, filled
from ring_jax.settings import Settings
from ring_jax.settings.answering import Search
from ring_jax.settings.experts import PAPER_LAYER_SHARE, Experts
from ring_jax.settings.training import StageSettings
from ring_jax.training import paper_stages, preparing
from ring_jax.training.activations import cache_tokens
from ring_jax.training.step import Objective, Stage

HAS_PRIMER, HAS_SINGLE_PASS, PACKED = False, True, ("cpt", "sft", "rl")
_EPOCHS, _ROW_FILL = 12, 0.9
_FEWEST_CPT_STEPS, _FEWEST_SFT_STEPS = 100, 200  # Adam needs about this many, however few tokens there are.
# Cautious routers protect general text at a width of 576. At 64 they cannot also tell what to send to the memory.
_CAUTIOUS_FROM_WIDTH = 256
_CAUTIOUS = {"basic_questions": True, "router_margin": 8.0, "decision_margin": 4.0}
_PLAIN = {"basic_questions": False, "router_margin": 0.0, "decision_margin": 0.0}


def resolved(settings: Settings) -> Settings:
    return settings.updated(
        {
            "experts": {"layer_share": settings.experts.layer_share or PAPER_LAYER_SHARE, "gated": True},
            "cpt": {"epochs": _EPOCHS if settings.cpt.epochs is None else settings.cpt.epochs},
            "search": {"width": settings.search.width or beam_search.WIDTH},
        }
    )


def experts_for(settings: Settings, arch: Architecture, tokens: int) -> Experts:
    """A router must choose among experts token by token, so a larger corpus gets no more."""
    return settings.experts


def directory(data: Prepared, chat: Chat, settings: Settings, arch: Architecture) -> Directory | None:
    return None


def unit_shape(data: Prepared, chat: Chat, directory: Directory | None) -> UnitShape:
    return UnitShape.measure(chat, data.units)


def with_shapes(settings: Settings, arch: Architecture, size: CorpusSize, execution: Execution) -> Settings:
    cpt = sizes.for_whole_units(settings.cpt, settings, arch, size, execution)
    sft = sizes.for_whole_units(settings.sft, settings, arch, size, execution)
    sft = filled(sft, **(_CAUTIOUS if arch.embed >= _CAUTIOUS_FROM_WIDTH else _PLAIN))
    rows = round_up(max(1, size.step_tokens // 2048), math.lcm(batch_shards(execution.mesh), settings.rl.group))
    rl = filled(settings.rl, length=round_up(size.longest_example(settings), 64), rows=rows)
    rl = sizes.with_rates(rl, sizes.usual_rate(arch) / 50, 1)
    for stage in (cpt, sft, rl):
        needed = size.opening + size.longest_block + (0 if stage is cpt else TAG_TOKENS + 16)
        require(
            (stage.length or 0) >= needed,
            f"{type(stage).__name__}.length = {stage.length} cannot hold the longest unit ({needed} tokens in all). "
            "Raise it, or lower DataSettings.max_unit_length.",
        )
    return dataclasses.replace(settings, cpt=cpt, sft=sft, rl=rl)


def _per_step(stage: StageSettings, streams: Streams, stream: Stream) -> float:
    return sizes.examples_per_step(stage, stream, len(streams.chat.opening), _ROW_FILL)


def with_steps(settings: Settings, streams: Streams, general: Sequence[Instruction]) -> Settings:
    def steps(stage: StageSettings, epochs: float | None, stream: Stream) -> int:
        return math.ceil((epochs or 0) * stream.epoch / _per_step(stage, streams, stream))

    cpt, sft = settings.cpt, settings.sft
    cpt = filled(cpt, steps=max(steps(cpt, cpt.epochs, paper_stages.memorising(streams, cpt)), _FEWEST_CPT_STEPS))
    sft = filled(
        sft, steps=max(steps(sft, sft.epochs, paper_stages.searching(streams, general, sft)), _FEWEST_SFT_STEPS)
    )
    rl = filled(settings.rl, steps=round_up(max(1, (sft.steps or 0) // 100), settings.rl.minibatches))
    return dataclasses.replace(settings, cpt=cpt, sft=sft, rl=rl)


def objective(settings: Settings, stage: str) -> Objective:
    return paper_stages.objective(getattr(settings, stage))


def step_flops(settings: Settings, arch: Architecture, stage: str, streams: Streams | None) -> int:
    own = getattr(settings, stage)
    return own.rows * own.length * costs.update_flops(arch, settings.experts, own.length, own.trains)


@dataclasses.dataclass(frozen=True)
class _Stages:
    work: Work

    def adjusted(self, settings: Settings) -> Settings:
        return settings

    def begin(self) -> None:
        pass

    def builders(self, filled: Settings) -> dict[str, Callable[[], Stage]]:
        work, placement = self.work, self.work.placement
        recites = work.continues and "search_gate" not in filled.cpt.trains
        build = paper_stages.PaperStages(
            work.streams,
            placement.execution.mesh,
            placement.device_tokens,
            placement.decode_batch,
            cache_tokens(filled.hardware, work.model),
            Routing.RECITE if recites else Routing.KNOWLEDGE,
            filled.hardware.input_workers,
        )
        return {
            "cpt": lambda: build.cpt(filled.cpt),
            "sft": lambda: build.sft(filled.sft, self._answered(filled)),
            "rl": lambda: build.rl(filled.rl, work.judge),
        }

    def _answered(self, settings: Settings) -> Sequence[Instruction]:
        """About as many general requests as SFT will reach, with their responses. They are stored, for resuming."""
        work, sft, store = self.work, settings.sft, self.work.folder.data / "general"
        if not sft.steps:
            return work.requests
        if not hosts.on_primary(lambda: is_written(store)):
            examples = sft.steps * _per_step(
                sft, work.streams, paper_stages.searching(work.streams, work.requests, sft)
            )
            count = max(1, math.ceil(examples * sft.general_ratio / (1 + sft.general_ratio)))
            used = [
                work.requests[i]
                for i in sorted(np.random.default_rng(settings.seed).permutation(len(work.requests))[:count])
            ]
            limits = sft.general_tokens, 2 * work.placement.decode_batch, sft.length or 0
            answered = preparing.with_responses(used, work.model, work.streams.chat, *limits)
            hosts.on_primary(lambda: write_records(store, answered))
        return Records(store, Instruction)

    def trained(self) -> dict[str, Any]:
        return {}


stages, passages = _Stages, beam_search.passages


def answers(library: Library, queries: Sequence[Query], search: Search, watch: Watch | None) -> list[Answer]:
    return (single_pass if search.single_pass else beam_search).answers(library, queries, search, watch)


def warm(library: Library, search: Search) -> None:
    """A beam search has too many shapes to compile them all, so this has those of one short question."""
    passages(library, [Query("What is this about?")], search, 1)


def explain(library: Library, answer: Answer, search: Search, names: Sequence[str]) -> RoutingPicture:
    if search.single_pass:
        return routing.trace_single_pass(library, answer, search, names)
    return routing.trace_beam_search(library, answer, names)
