"""Full tuning and LoRA, as stages of the one loop."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ring_jax.comparison.parts import adapters
from ring_jax.comparison.parts.indexes import passage_text
from ring_jax.comparison.settings import Tuning
from ring_jax.corpus.records import Triple
from ring_jax.data import examples
from ring_jax.data.batch import Layout
from ring_jax.data.chat import Chat
from ring_jax.data.examples import Example
from ring_jax.data.packing import PackedBatches, fixed_batches
from ring_jax.data.streams import Stream, Streams
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import BASIC, Routing
from ring_jax.run import checkpoints
from ring_jax.run.folder import RunFolder
from ring_jax.settings.training import Checkpointing, StageSettings
from ring_jax.training.loop import run_stage
from ring_jax.training.losses import DCALoss
from ring_jax.training.optimizer import make_optimizer
from ring_jax.training.step import Objective, Stage, initial_optimizer, make_update

NEXT_TOKEN = DCALoss(1.0, True)
_LEAST_STEPS = 100
_BASE_WEIGHTS = nnx.Not(nnx.PathContains("experts"))


def plain_text(tokens: Sequence[int]) -> Example:
    """With a loss on every token."""
    return examples.dca_view(tokens, 1.0, len(tokens) - 1, BASIC)


def answering(chat: Chat, prompt: str, answer: str) -> Example:
    return examples.exchange(chat, chat.prompt(prompt), [*chat.encode(answer), chat.stop_ids[0]], BASIC)


def taught_answer(triple: Triple) -> str:
    """A probe's own answer is a word or two that its question hardly settles. A model that is taught those learns to
    reply with any word or two, so it is taught their sentence."""
    return triple.reference if triple.origin == "probe" else triple.answer


def trainable_copy(model: Decoder, rank: int | None, alpha: float, seed: int) -> tuple[Decoder, nnx.filterlib.Filter]:
    """With LoRA on every projection or, with no rank, with float32 weights of its own. Also gives what trains."""
    if rank:
        factors = adapters.initial(model, adapters.EVERY_PROJECTION, rank, seed)
        return adapters.adapted(model, factors, alpha / rank), nnx.LoRAParam
    weights, rest = nnx.state(model, _BASE_WEIGHTS, ...)
    own = jax.tree.map(lambda x: jnp.array(x, jnp.float32), weights)
    return nnx.merge(nnx.graphdef(model), own, rest), _BASE_WEIGHTS


def train(model: Decoder, stages: Sequence[Stage], folder: RunFolder, checkpointing: Checkpointing) -> int:
    """Trains in place, or restores what has been trained. Returns the bytes that were learned."""
    trains = nnx.filterlib.to_predicate(stages[0].objective.trainable)

    def stored(model: Decoder) -> dict[str, Any]:
        params = ((path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param))
        return {"-".join(map(str, path)).replace(".", "-"): node for path, node in params if trains(path, node)}

    for stage in stages:
        if folder.progress(stage.name)["finished"]:
            checkpoints.restore_learned(folder.last_checkpoint(stage.name), model, stored)
        else:
            run_stage(model, dataclasses.replace(stage, stored=stored), folder, checkpointing, threading.Event())
            checkpoints.settle(folder, [stage.name])
    return sum(leaf.nbytes for leaf in jax.tree.leaves(stored(model)))


class Pace(NamedTuple):
    """In seconds."""

    compiling: float
    step: float

    def steps_in(self, seconds: float) -> int:
        return max(1, round((seconds - self.compiling) / self.step))


def _objective(trains: nnx.filterlib.Filter, steps: int, rate: float) -> Objective:
    return Objective(trains, Routing.BASIC, NEXT_TOKEN, make_optimizer(StageSettings(steps=steps, learning_rate=rate)))


def pace(model: Decoder, trains: nnx.filterlib.Filter, layout: Layout) -> Pace:
    """Times a few steps, whose rate of 0 leaves the model as it was."""
    objective = _objective(trains, 1, 0.0)
    update, state = make_update(model, objective), initial_optimizer(model, objective)
    params, frozen = nnx.state(model, trains, ...)
    batch, moments = next(fixed_batches([plain_text([0] * layout.room)] * layout.rows, layout)), [time.perf_counter()]
    for _ in range(4):
        params, state, _ = jax.block_until_ready(update(params, state, frozen, batch))
        moments.append(time.perf_counter())
    nnx.update(model, params)
    first, *later = np.diff(moments).tolist()
    return Pace(max(first - min(later), 0.0), min(later))


def stages(
    streams: Streams,
    layout: Layout,
    trains: nnx.filterlib.Filter,
    rate: float,
    settings: Tuning,
    timed_steps: Callable[[float], int],
) -> list[Stage]:
    """A stage with no epochs gets the `timed_steps` of its share of the time."""
    chat = streams.chat

    def question(triple: Triple) -> Example:
        return answering(chat, triple.question, taught_answer(triple))

    def stage(name: str, stream: Stream, epochs: float | None, share: float, rate: float) -> Stage:
        if epochs is None:
            steps = timed_steps(share) if share else 0
        else:
            length = np.mean([len(example["tokens"]) for example in stream.items[:256]])
            steps = math.ceil(epochs * stream.epoch / (layout.rows * max(1, layout.room / length - 0.5)))
            steps = max(steps, _LEAST_STEPS if settings.least_steps is None else settings.least_steps) if epochs else 0
        return Stage(name, _objective(trains, steps, rate), PackedBatches(stream.items, layout), steps)

    units, triples = streams.units(), streams.questions(settings.probes_per_unit)
    texts = units.items.map(lambda unit: plain_text([*chat.encode(passage_text(unit)), chat.stop_ids[0]]))
    questions, share = Stream(triples.items.map(question), triples.epoch), settings.qa_share
    return [
        stage("cpt", Stream(texts, units.epoch), settings.cpt_epochs, 1 - share, rate),
        stage("qa", questions, settings.qa_epochs, share, settings.qa_rate * rate),
    ]
