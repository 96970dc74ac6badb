"""`cpt_step`: one and the same update, by us and by PyTorch."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from benchmarks.speed import peer, timing
from ring_jax import recipes
from ring_jax.data.batch import Batch, Layout
from ring_jax.data.packing import pack
from ring_jax.data.streams import Streams
from ring_jax.model import costs
from ring_jax.model.base import Base
from ring_jax.model.decoder import Decoder
from ring_jax.model.startup import start
from ring_jax.model.weights import load_decoder
from ring_jax.recipes import sizes
from ring_jax.settings.bindings import configure
from ring_jax.training import paper_stages
from ring_jax.training.step import Objective, initial_optimizer, make_update

_SIDE, _PRODUCTS = 2048, 10


class Trainer:
    def __init__(self, model: Decoder, objective: Objective) -> None:
        self.model, self._objective = model, objective
        self._update, self._state = make_update(model, self._objective), initial_optimizer(model, self._objective)

    def step(self, batch: Batch) -> float:
        params, frozen = nnx.state(self.model, self._objective.trainable, ...)
        params, self._state, metrics = self._update(params, self._state, frozen, batch)
        nnx.update(self.model, params)
        return float(metrics["loss"])


class Contest:
    """The settings of `runs/single_pass.gin` for this corpus, which the peer is held to as well."""

    def __init__(self, base: Base, streams: Streams) -> None:
        self.base, self.streams = base, streams
        self._unaddressed = dataclasses.replace(streams, directory=None, experts=1)
        paper = recipes.resolved(configure(["runs/single_pass.gin"]))
        self._placement = start(paper, base.architecture)
        settings = recipes.paper.with_shapes(
            paper, base.architecture, sizes.CorpusSize.of(streams), self._placement.execution
        )
        self._settings = recipes.paper.with_steps(settings, self._unaddressed, [])
        self.cpt, self.layers = self._settings.cpt, self._settings.experts.layers(base.architecture)

    def _model(self) -> Decoder:
        return load_decoder(self.base, self._settings.experts, self._placement.execution)

    def _layout(self, rows: int) -> Layout:
        mesh, opening = self._placement.execution.mesh, tuple(self.streams.chat.opening)
        return Layout(rows, self.cpt.length or 0, mesh, self._placement.device_tokens, opening)

    def three_passes(self) -> Iterator[Batch]:
        """The paper's recipe: each batch of units is run once for each view."""
        cpt = self.cpt
        layout = self._layout(len(cpt.views) * (cpt.rows or 1))
        views = (
            paper_stages.memorising(self._unaddressed, dataclasses.replace(cpt, views=(view,), every_view=True))
            for view in cpt.views
        )
        for rows in zip(*[pack(view.items, layout) for view in views] * (cpt.rows or 1), strict=True):
            yield layout.assemble(dict(enumerate(rows)))

    def step(self, repeats: int, *, compiled: bool) -> dict[str, Any]:
        cpt, batch = self.cpt, next(self.three_passes())
        trainers: dict[str, Trainer | peer.Trainer] = {
            "ours": Trainer(self._model(), paper_stages.objective(cpt)),
            "eager": peer.Trainer(self.base.folder, self.layers, cpt),
        }
        if compiled:
            trainers["torch.compile"] = peer.Trainer(self.base.folder, self.layers, cpt, compiled=True)
        losses: dict[str, list[float]] = {name: [] for name in trainers}

        def step(name: str) -> None:
            losses[name].append(trainers[name].step(batch))

        # The product is timed in the same turns, since a shared machine's speed drifts.
        matrix = jax.random.normal(jax.random.key(0), (_SIDE, _SIDE))
        works: dict[str, Any] = {name: functools.partial(step, name) for name in trainers}
        works["matmul"] = lambda: [(matrix @ matrix).block_until_ready() for _ in range(_PRODUCTS)]
        times = timing.in_turns(works, repeats, warm_ups=1)
        first = [values[0] for values in losses.values()]
        assert np.ptp(first) < 1e-3, f"The steps are not the same: their first losses are {first}."
        ours, *theirs, products = (time.seconds for time in times.values())
        rate = _PRODUCTS * 2 * _SIDE**3 / products
        own, peers = (self._flops(batch) / seconds / rate for seconds in (ours, min(theirs)))
        return {
            "ratio": min(theirs) / ours,
            "measured": f"{own:.0%} of the matmul rate, to {peers:.0%}",
            "tokens": batch.tokens.size,
            "timings": times,
            "matmul_flops": rate,
        }

    def _flops(self, batch: Batch) -> int:
        """Causal attention over the row, and the head only where there is a loss."""
        arch, cpt = self.base.architecture, self.cpt
        each = costs.update_flops(arch, self._settings.experts, cpt.length or 0, cpt.trains)
        return batch.tokens.size * each - int((batch.weights == 0).sum()) * 4 * arch.embed * arch.vocab
