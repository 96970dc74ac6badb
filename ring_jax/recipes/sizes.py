"""How both recipes size a stage for a corpus."""

import dataclasses
import math
from typing import Self, TypeVar

import numpy as np

from ring_jax.corpus.store.prepared import Prepared
from ring_jax.corpus.text.markup import TAG_TOKENS
from ring_jax.data.streams import Stream, Streams
from ring_jax.model.config import Architecture, Execution
from ring_jax.parallel.sharding import batch_shards, round_up
from ring_jax.settings import Settings
from ring_jax.settings.training import StageSettings
from ring_jax.training.rollouts import QUESTION_TOKENS

S = TypeVar("S", bound=StageSettings)

CHARACTERS_PER_TOKEN = 4
_MOST_STEP_TOKENS = 2**19
_ROUTER_SPEED = 20  # The router starts from zero, where the gate starts from a trained one.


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

    @property
    def step_tokens(self) -> int:
        """A small corpus gets many small steps; a large one gets batches that can keep a pod busy."""
        return min(2 ** round(math.log2(max(self.total / 64, 512))), _MOST_STEP_TOKENS)

    def longest_example(self, settings: Settings) -> int:
        return self.opening + QUESTION_TOKENS + self.longest_block + settings.rl.max_answer_tokens + TAG_TOKENS


def filled(settings: S, **defaults: float) -> S:
    return dataclasses.replace(settings, **{name: x for name, x in defaults.items() if getattr(settings, name) is None})  # type: ignore[arg-type]


def with_rates(stage: S, rate: float, router_speed: float) -> S:
    rate = rate if stage.learning_rate is None else stage.learning_rate
    return filled(stage, learning_rate=rate, router_learning_rate=router_speed * rate)


def usual_rate(arch: Architecture) -> float:
    """Adam's best rate falls with the width of the model."""
    return min(0.6 / arch.embed, 3e-3)


def for_whole_units(stage: S, settings: Settings, arch: Architecture, size: CorpusSize, execution: Execution) -> S:
    """Long rows pack better, but XLA's attention computes a row's whole square, so it gets more and shorter ones."""
    longest, short = size.longest_example(settings), execution.attention == "xla" and stage.rows is None
    length = round_up(longest if short else max(longest, min(size.step_tokens, 2048)), 512)
    rows = round_up(max(1, size.step_tokens // (stage.length or length)), batch_shards(execution.mesh))
    return with_rates(filled(stage, length=length, rows=rows), usual_rate(arch), _ROUTER_SPEED)


def examples_per_step(stage: StageSettings, stream: Stream, opening: int, fill: float) -> float:
    assert stage.rows and stage.length
    room = stage.length - opening
    return float(stage.rows * room * fill / np.mean([min(len(one["tokens"]), room) for one in stream.items[:512]]))
