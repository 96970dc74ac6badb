"""`cpt_step` and `time_to_memorise`."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from benchmarks.speed import peer, timing
from ring_jax.commands.bench import matmul_flops
from ring_jax.config import defaults, recipe
from ring_jax.config.bindings import configure
from ring_jax.console import say
from ring_jax.data.batch import Batch, Layout
from ring_jax.data.packing import fixed_batches, pack
from ring_jax.data.streams import Streams
from ring_jax.model import costs
from ring_jax.model.base import Base
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.model.weights import load_decoder
from ring_jax.placement.startup import start
from ring_jax.training import stages
from ring_jax.training.losses import DCALoss
from ring_jax.training.settings import CPT
from ring_jax.training.step import initial_optimizer, make_update, mean_loss

MEMORISED = 0.1
"""The causal loss on the units, in nats a token, that both sides train to."""
_MEASURED_EVERY = 1 / 12  # Of the schedule.


class Trainer:
    def __init__(self, model: Decoder, settings: CPT) -> None:
        self.model, self._objective = model, stages.objective(settings)
        self._update, self._state = make_update(model, self._objective), initial_optimizer(model, self._objective)

    def step(self, batch: Batch) -> float:
        params, frozen = nnx.state(self.model, self._objective.trainable, ...)
        params, self._state, metrics = self._update(params, self._state, frozen, batch)
        nnx.update(self.model, params)
        return float(metrics["loss"])

    def mean_loss(self, batches: list[Batch]) -> float:
        return mean_loss(self.model, batches, DCALoss(1.0, True), Routing.KNOWLEDGE)


class Contest:
    """The settings of `runs/single_pass.gin` for this corpus, which the peer is held to as well."""

    def __init__(self, base: Base, streams: Streams) -> None:
        self._base, self._streams = base, streams
        paper = recipe.resolved(configure(["runs/single_pass.gin"]))
        self._placement = start(paper, base.architecture)
        settings = defaults.with_shapes(paper, base.architecture, defaults.CorpusSize.of(streams), 1, "xla")
        self._settings = defaults.with_steps(settings, streams, [])
        self._layers = self._settings.experts.layers(base.architecture)

    def _model(self) -> Decoder:
        return load_decoder(self._base, self._settings.experts, self._placement.execution)

    def _layout(self, rows: int) -> Layout:
        mesh, opening = self._placement.execution.mesh, tuple(self._streams.chat.opening)
        return Layout(rows, self._settings.cpt.length or 0, mesh, self._placement.device_tokens, opening)

    def _three_passes(self) -> Iterator[Batch]:
        """The paper's recipe: each batch of units is run once for each view."""
        cpt = self._settings.cpt
        layout = self._layout(len(cpt.views) * (cpt.rows or 1))
        views = (
            stages.memorising(self._streams, dataclasses.replace(cpt, views=(view,), every_view=True))
            for view in cpt.views
        )
        for rows in zip(*[iter(pack(view.items, layout)) for view in views] * (cpt.rows or 1), strict=True):
            yield layout.assemble(dict(enumerate(rows)))

    def step(self, repeats: int) -> dict[str, Any]:
        cpt, batch = self._settings.cpt, next(self._three_passes())
        trainers: dict[str, Trainer | peer.Trainer] = {
            "ours": Trainer(self._model(), cpt),
            "eager": peer.Trainer(self._base.folder, self._layers, cpt),
            "torch.compile": peer.Trainer(self._base.folder, self._layers, cpt, compiled=True),
        }
        losses: dict[str, list[float]] = {name: [] for name in trainers}

        def step(name: str) -> None:
            losses[name].append(trainers[name].step(batch))

        times = timing.in_turns({name: functools.partial(step, name) for name in trainers}, repeats)
        first = [values[0] for values in losses.values()]
        assert np.ptp(first) < 1e-3, f"The steps are not the same: their first losses are {first}."
        ours, *theirs = (time.seconds for time in times.values())
        rate, tokens = matmul_flops(self._placement.execution.dtype), batch.tokens.size
        return {
            "ratio": min(theirs) / ours,
            "tokens": tokens,
            "timings": times,
            "matmul_flops": rate,
            "utilisation": self._flops(batch) / ours / rate,
        }

    def _flops(self, batch: Batch) -> int:
        """Causal attention over the row, and the head only where there is a loss."""
        arch, cpt = self._base.architecture, self._settings.cpt
        each = costs.update_flops(arch, self._settings.experts, cpt.length or 0, cpt.trains)
        return batch.tokens.size * each - int((batch.weights == 0).sum()) * 4 * arch.embed * arch.vocab

    def memorise(self, peer_rates: Sequence[float], *, compiled: bool) -> dict[str, Any]:
        """Filling the cache counts against us. Measuring the loss, and compiling, count against no one."""
        cpt, model, layout = self._settings.cpt, self._model(), self._layout(self._settings.cpt.rows or 1)
        sizes = self._placement.device_tokens, 1, self._settings.hardware.cache_tokens(model)
        build = stages.Stages(self._streams, layout.mesh, *sizes)
        units = stages.memorising(self._streams, dataclasses.replace(cpt, views=((1.0, 1.0),)))
        measured = list(fixed_batches(units.items[: int(units.epoch)], layout))

        def drawn() -> Iterator[Batch]:
            source = build.cpt(cpt).batches
            return (source.draw(model)[0][0] for _ in itertools.count())

        ours = _time_to_memorise(Trainer(model, cpt), drawn, cpt.steps or 0, measured)
        steps = math.ceil((cpt.epochs or 0) * len(measured))
        theirs: dict[str, dict[str, Any]] = {}
        for rate in peer_rates:
            settings = dataclasses.replace(cpt, learning_rate=rate, steps=steps)
            trainer = peer.Trainer(self._base.folder, self._layers, settings, compiled=compiled)
            best = min((run["steps"] for run in theirs.values() if run["reached"]), default=steps)
            theirs[f"{rate:g}"] = _time_to_memorise(trainer, self._three_passes, steps, measured, give_up=best)
        reached = [run["seconds"] for run in theirs.values() if run["reached"]]
        assert ours["reached"] and reached, f"The loss did not come down to {MEMORISED}: {ours}, {theirs}"
        return {"ratio": min(reached) / ours["seconds"], "loss": MEMORISED, "ours": ours, "peer_by_rate": theirs}


def _time_to_memorise(
    trainer: Trainer | peer.Trainer,
    batches: Callable[[], Iterator[Batch]],
    steps: int,
    measured: list[Batch],
    give_up: float = math.inf,
) -> dict[str, Any]:
    """The moment at which the loss crossed `MEMORISED` is interpolated, on a log scale, between two measurements."""
    next(batches())  # Compiles whatever makes the batches.
    stream, every = batches(), math.ceil(steps * _MEASURED_EVERY)
    drawing, stepping, losses = [], [], {0: math.inf}
    for step in range(1, steps + 1):
        held: list[Batch] = []
        drawing.append(timing.seconds(lambda: held.append(jax.block_until_ready(next(stream)))))  # noqa: B023
        stepping.append(timing.seconds(lambda: trainer.step(held[0])))  # noqa: B023
        if step % every == 0:
            losses[step] = trainer.mean_loss(measured)
            say(f"  step {step}: loss {losses[step]:.3f}")
            if losses[step] <= MEMORISED or step >= give_up:
                break
    typical = float(np.median(stepping))
    compiling, stepping[:2] = sum(stepping[:2]) - 2 * typical, [typical, typical]
    (before, high), (after, low) = list(losses.items())[-2:]
    share = math.log(high / MEMORISED) / math.log(high / low) if low <= MEMORISED and high < math.inf else 1
    crossed = before + share * (after - before)
    elapsed = np.interp(crossed, np.arange(1, len(stepping) + 1), np.cumsum(np.add(drawing, stepping)))
    return {"reached": low <= MEMORISED, "steps": crossed, "seconds": float(elapsed), "compile_seconds": compiling}
