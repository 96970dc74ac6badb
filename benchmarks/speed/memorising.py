"""`time_to_memorise`: the time until 98% of the units are recited word for word."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks.speed import peer
from benchmarks.speed.training import Contest, Trainer
from ring_jax import recipes
from ring_jax.console import say
from ring_jax.corpus.text import markup
from ring_jax.data.examples import content_start
from ring_jax.data.streams import Streams
from ring_jax.decode.prefill import chunked
from ring_jax.decode.recital import RecitalBatch, recite
from ring_jax.errors import require
from ring_jax.evaluation.judges import match_judge
from ring_jax.files.scratch import scratch_folder
from ring_jax.model.base import Base
from ring_jax.model.decoder import Decoder
from ring_jax.model.startup import start
from ring_jax.model.weights import load_decoder
from ring_jax.recipes import default, sizes
from ring_jax.recipes.protocol import Work
from ring_jax.run.folder import RunFolder
from ring_jax.settings import Settings

MEMORISED = 0.98
_RECITED_AT_ONCE = 240


@contextlib.contextmanager
def _compilations() -> Iterator[list[float]]:
    """The seconds that XLA takes over each. Tracing is not among them."""
    seconds: list[float] = []

    def note(event: str, duration: float, **_: Any) -> None:
        seconds.extend([duration] if event.endswith("backend_compile_duration") else [])

    jax.monitoring.register_event_duration_secs_listener(note)  # type: ignore[arg-type]
    try:
        yield seconds
    finally:
        jax.monitoring.unregister_event_duration_listener(note)  # type: ignore[arg-type]


def ours(base: Base, streams: Streams) -> dict[str, Any]:
    """The default recipe's whole CPT, with filling its cache, checking and mending. It does not stop at 98%."""
    assert streams.directory is not None
    arch, size = base.architecture, sizes.CorpusSize.of(streams)
    settings = recipes.resolved(Settings().updated({"addressing": {"embedder": None}, "reading": {"passages": 0}}))
    settings = dataclasses.replace(settings, experts=default.experts_for(settings, arch, size.total))
    placement = start(settings, arch)
    model = load_decoder(base, settings.experts, placement.execution)
    with scratch_folder() as folder:
        stages = default.stages(Work(RunFolder.at(folder), base, model, placement, streams, settings, match_judge))
    settings = default.with_steps(
        default.with_shapes(stages.adjusted(settings), arch, size, model.execution), streams, []
    )
    stages.begin()

    with _compilations() as compiling:
        began, steps, stage = time.perf_counter(), 0, stages.builders(settings)["cpt"]()
        trainer = Trainer(model, stage.objective)
        while steps < stage.steps:
            stage.before_step.get(steps, lambda _: None)(model)
            if not (batches := stage.batches.draw(model)[0]):
                break
            steps += len([trainer.step(batch) for batch in batches[: stage.steps - steps]])
        assert stage.check
        stage.check(model)
        seconds = time.perf_counter() - began - sum(compiling)
    say(f"CPT took {seconds:.0f} s, and {sum(compiling):.0f} s more to compile. Reciting every unit.")
    times = {"seconds": seconds, "compile_seconds": sum(compiling), "steps": steps}
    return times | {"recited": _recited(model, streams), "data": streams.data.report["checksum"]}


def _recited(model: Decoder, streams: Streams) -> float:
    """Freely, and apart from CPT's own check."""
    directory, wrong = streams.directory, set()
    assert directory is not None and model.address_table is not None
    count = len(directory.owners)
    for some in chunked(range(count), math.ceil(count / math.ceil(count / _RECITED_AT_ONCE))):
        written = recite(
            model, RecitalBatch.of(model.address_table, directory, some, model.arch.vocab), directory.piece_tokens
        )
        pairs = zip(some, written, strict=True)
        wrong |= {directory.owners[i] for i, tokens in pairs if tokens != streams.pieces[i]["targets"].tolist()}
    return 1 - len(wrong) / len(directory.lengths)


def theirs(contest: Contest, seconds: float, rate: float, *, compiled: bool) -> dict[str, Any]:
    """The paper's CPT, on a schedule that is fitted to these seconds. Its first step, which compiles, is free."""
    streams, cpt = contest.streams, dataclasses.replace(contest.cpt, learning_rate=rate)
    trainer = peer.Trainer(contest.base.folder, contest.layers, cpt, compiled=compiled)
    batches = contest.three_passes()
    losses, spent, examples = [trainer.step(next(batches), progress=0)], 0.0, 0
    while spent < seconds:
        batch, began = next(batches), time.perf_counter()
        losses.append(trainer.step(batch, progress=spent / seconds))
        spent += time.perf_counter() - began
        examples += int(np.sum((batch.positions == batch.shared_prefix) & (batch.segment_ids > 0)))
    reached = _recites(trainer, streams)
    say(f"The peer {'reached' if reached else 'missed'} it in {spent:.0f} s, at a loss of {losses[-1]:.2f}.")
    epochs = examples / len(cpt.views) / len(streams.data.units)
    return {"reached": reached, "seconds": spent, "rate": rate, "epochs": epochs, "last_loss": losses[-1]}


def _recites(trainer: peer.Trainer, streams: Streams) -> bool:
    """Each unit is cued with its title and as much of its opening as tells it from the others."""
    chat, spare = streams.chat, (1 - MEMORISED) * len(streams.data.units)
    for unit in streams.data.units:
        block = chat.encode(markup.retrieval_block(unit))
        cue = len(chat.opening) + min(content_start(chat, block) + streams.shape.opening_tokens, len(block) - 1)
        spare -= not trainer.continues(chat.opening + block, cue)
        if spare < -1e-9:
            return False
    return True


def compare(
    contest: Contest, own: dict[str, Any], allowances: Sequence[float], rates: Sequence[float], *, compiled: bool
) -> dict[str, Any]:
    """The peer gets each multiple of our time in turn. The ratio is above the greatest at which it failed."""
    require(own["data"] == contest.streams.data.report["checksum"], "Run the part our-memorising on this corpus first.")
    assert own["recited"] >= MEMORISED, f"Only {own['recited']:.1%} of the units are recited word for word."
    above, below, runs = 0.0, None, []
    for allowance in sorted(allowances):
        runs += (tried := [theirs(contest, allowance * own["seconds"], rate, compiled=compiled) for rate in rates])
        if any(run["reached"] for run in tried):
            below = allowance
            break
        above = allowance
    shown = f"over {above:g}" if below is None else f"{above:g} to {below:g}"
    measured = f"{own['recited']:.1%} of {len(contest.streams.data.units):,} units in {own['seconds']:.0f} s"
    measured += f"; the peer had not reached {MEMORISED:.0%} in {runs[-1]['seconds']:.0f} s" if below is None else ""
    return {"ratio": above, "shown": shown, "measured": measured, "peer": runs}
