"""Fills in the settings that depend on the corpus, the base model and the first hardware."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self, TypeVar

import numpy as np

from ring_jax.config.settings import Settings
from ring_jax.corpus.records import Instruction
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.corpus.text.markup import TAG_TOKENS
from ring_jax.data.streams import Stream, Streams
from ring_jax.errors import require
from ring_jax.model.config import Architecture
from ring_jax.platform.sharding import round_up
from ring_jax.training import stages
from ring_jax.training.head_stages import search_counts
from ring_jax.training.rollouts import QUESTION_TOKENS
from ring_jax.training.settings import StageSettings

S = TypeVar("S", bound=StageSettings)

CHARACTERS_PER_TOKEN = 4

# Adam needs about this many steps, however few tokens there are.
_FEWEST_STEPS = {"cpt": 100, "sft": 200}
_FEWEST_PIECE_STEPS, _FEWEST_REPAIR_STEPS = 40, 60
_PIECE_ROW, _MOST_PIECE_ROWS = 256, 256
_RELATIVE_RATE = 0.025
_MOST_STEP_TOKENS = 2**19
_ROW_FILL, _PIECE_FILL = 0.9, 0.98
_ROUTER_SPEED = 20  # The router starts from zero, where the gate starts from a trained one.
# Cautious routers protect general text at a width of 576. At 64 they cannot also tell what to send to the memory.
_CAUTIOUS_FROM_WIDTH = 256
_CAUTIOUS = {"basic_questions": True, "router_margin": 8.0, "decision_margin": 4.0}
_PLAIN = {"basic_questions": False, "router_margin": 0.0, "decision_margin": 0.0}


def corpus_tokens(data: Prepared) -> int:
    lengths = data.report["lengths"]
    return lengths["total_unit"] // (1 if lengths["unit"] == "tokens" else CHARACTERS_PER_TOKEN)


@dataclasses.dataclass(frozen=True)
class CorpusSize:
    """In tokens."""

    total: int
    longest_block: int
    opening: int
    """The length of the chat template's opening."""

    @classmethod
    def of(cls, streams: Streams) -> Self:
        return cls(corpus_tokens(streams.data), streams.shape.longest_block, len(streams.chat.opening))


def _filled(settings: S, **defaults: float) -> S:
    return dataclasses.replace(settings, **{name: x for name, x in defaults.items() if getattr(settings, name) is None})  # type: ignore[arg-type]


def _with_rates(stage: S, rate: float, router_speed: float) -> S:
    rate = rate if stage.learning_rate is None else stage.learning_rate
    return _filled(stage, learning_rate=rate, router_learning_rate=router_speed * rate)


def with_shapes(
    settings: Settings,
    arch: Architecture,
    size: CorpusSize,
    shards: int,
    attention: str = "pallas",
    weight_size: float | None = None,
) -> Settings:
    """Batch shapes, learning rates and routers' labels. `shards` is how many devices a batch is split over.

    `weight_size` is the root mean square of the weights that an expert starts from.
    """
    longest = size.opening + QUESTION_TOKENS + size.longest_block + settings.rl.max_answer_tokens + TAG_TOKENS
    # A small corpus gets many small steps; a large one gets batches that can keep a pod busy.
    step_tokens = min(2 ** round(math.log2(max(size.total / 64, 512))), _MOST_STEP_TOKENS)
    rate = min(0.6 / arch.embed, 3e-3)  # Adam's best rate falls with the width of the model.

    def shaped(stage: S) -> S:
        # Long rows pack better, but XLA's attention computes a row's whole square, so it gets more and shorter ones.
        short = attention == "xla" and stage.rows is None
        length = round_up(longest if short else max(longest, min(step_tokens, 2048)), 512)
        rows = round_up(max(1, step_tokens // (stage.length or length)), shards)
        return _with_rates(_filled(stage, length=length, rows=rows), rate, _ROUTER_SPEED)

    rl_rows = round_up(max(1, step_tokens // 2048), math.lcm(shards, settings.rl.group))
    rl = _with_rates(_filled(settings.rl, length=round_up(longest, 64), rows=rl_rows), rate / 50, 1)
    cpt = settings.cpt
    if settings.addressing.alone:  # Pieces are short, and each expert needs rows of its own.
        length = cpt.length or max(_PIECE_ROW, (attention != "xla") * step_tokens // max(shards, _MOST_PIECE_ROWS))
        count = settings.experts.count
        rows = cpt.rows or round_up(max(step_tokens // length, 2 * count), shards)
        cpt = _filled(
            dataclasses.replace(cpt, length=length, rows=round_up(rows, count)),
            learning_rate=_RELATIVE_RATE * weight_size if weight_size else rate,
        )
    sft = _filled(shaped(settings.sft), **(_CAUTIOUS if arch.embed >= _CAUTIOUS_FROM_WIDTH else _PLAIN))
    settings = dataclasses.replace(settings, cpt=shaped(cpt), sft=sft, rl=rl)
    if settings.addressing.enabled:
        needed = settings.addressing.piece_tokens + (1 if settings.addressing.alone else size.opening)
        require((settings.cpt.length or 0) >= needed, f"CPT.length must be at least {needed}, to hold a piece.")
    for stage in (settings.cpt, settings.sft, settings.rl) * (not settings.addressing.alone):
        needed = size.opening + size.longest_block + (stage is not settings.cpt) * (TAG_TOKENS + 16)
        require(
            (stage.length or 0) >= needed,
            f"{type(stage).__name__}.length = {stage.length} cannot hold the longest unit ({needed} tokens in all). "
            "Raise it, or lower DataSettings.max_unit_length.",
        )
    return settings


def _examples_per_step(stage: StageSettings, streams: Streams, stream: Stream) -> float:
    assert stage.rows and stage.length
    by_row = streams.directory is not None and streams.directory.by_row
    room = stage.length - len(streams.chat.opening[: 1 if by_row else None])
    mean_length = np.mean([min(len(example["tokens"]), room) for example in stream.items[:512]])
    return float(stage.rows * room * (_PIECE_FILL if by_row else _ROW_FILL) / mean_length)


def general_in_use(settings: Settings, streams: Streams, general: Sequence[Instruction]) -> list[Instruction]:
    """A sample of about as many general requests as SFT will reach, since the base model has to answer each."""
    sft = settings.sft
    examples = (sft.steps or 0) * _examples_per_step(sft, streams, stages.searching(streams, general, sft))
    count = max(1, math.ceil(examples * sft.general_ratio / (1 + sft.general_ratio)))
    return [general[i] for i in sorted(np.random.default_rng(settings.seed).permutation(len(general))[:count])]


def with_steps(settings: Settings, streams: Streams, general: Sequence[Instruction]) -> Settings:
    """Steps, from epochs. The shapes must have been filled in."""
    addressing = settings.addressing

    def steps(stage: StageSettings, epochs: float, parts: Sequence[Stream], fewest: int) -> int:
        each = _examples_per_step(stage, streams, parts[0]) / len(parts)
        return max(math.ceil(epochs * max(part.epoch for part in parts) / each), fewest)

    assert settings.cpt.epochs is not None
    fewest = _FEWEST_PIECE_STEPS if addressing.alone else _FEWEST_STEPS["cpt"]
    parts = stages.cpt_streams(streams, settings.cpt, addressing)
    cpt = _filled(settings.cpt, steps=steps(settings.cpt, settings.cpt.epochs, parts, fewest))
    if addressing.repair_steps is None:
        repair = max(_FEWEST_REPAIR_STEPS, (cpt.steps or 0) // 3) * bool(addressing.enabled and cpt.steps)
        addressing = dataclasses.replace(addressing, repair_steps=repair)
    if addressing.alone:
        questions = sum(search_counts(streams, addressing)) if addressing.embedder else 0
        reading = settings.reading
        course = streams.course(reading.questions if settings.trains_adapter else 0)
        wanted = (
            math.ceil(reading.epochs * len(course.sittings) / reading.cases) if reading.steps is None else reading.steps
        )
        settings = settings.updated({"reading": {"steps": wanted if course.lessons else 0}})
        sft = _filled(settings.sft, steps=max(math.ceil(questions / addressing.questions), settings.reading.steps or 0))
        rl = _filled(
            settings.rl,
            steps=round_up(
                math.ceil(reading.rl_epochs * len(course.lessons) / reading.rl_questions), reading.minibatches
            ),
        )
        rl = rl if course.lessons and sft.steps else dataclasses.replace(rl, steps=0)
    else:
        searching = [stages.searching(streams, general, settings.sft)]
        sft = _filled(settings.sft, steps=steps(settings.sft, settings.sft.epochs, searching, _FEWEST_STEPS["sft"]))
        rl = _filled(settings.rl, steps=round_up(max(1, (sft.steps or 0) // 100), settings.rl.minibatches))
    return dataclasses.replace(settings, cpt=cpt, sft=sft, rl=rl, addressing=addressing)
