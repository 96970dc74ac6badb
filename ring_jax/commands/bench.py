"""`ring bench`: the speed of each stage's update, and of sampling, on the hardware at hand.

The stages are the paper's, and then the default recipe's CPT. The weights and tokens are random, so that only a
model's config is needed.
"""

import dataclasses
import os
import time
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import nnx

from ring_jax import recipes
from ring_jax.console import doing, never_silent
from ring_jax.data import examples
from ring_jax.data.batch import Batch, Layout, Row
from ring_jax.data.packing import single_row
from ring_jax.decode.sampler import Rules, generate
from ring_jax.model.address_table import AddressTable
from ring_jax.model.base import Base
from ring_jax.model.config import Architecture
from ring_jax.model.costs import forward_flops, update_flops
from ring_jax.model.decoder import Decoder
from ring_jax.model.startup import start
from ring_jax.model.weights import random_decoder
from ring_jax.parallel import cluster
from ring_jax.parallel.devices import Placement, chip_of
from ring_jax.parallel.sharding import batch_shards, device_of
from ring_jax.recipes import sizes
from ring_jax.settings import Settings
from ring_jax.settings.training import CPT, RL, SFT
from ring_jax.training.rollouts import with_old_log_probs
from ring_jax.training.step import initial_optimizer, make_update

_REPEATS = 5
_SAMPLED_TOKENS = 32
_STILL: dict[str, Any] = {"steps": 1, "learning_rate": 1e-9, "router_learning_rate": 1e-9}
"""At a real rate the routers would soon learn to send every token one way."""
_DEFAULT = {"recipe": "default", "cpt": {"rows": None, "length": None}}


@never_silent()
def bench(
    base: epath.PathLike,
    settings: Settings,
    profile: epath.PathLike | None = None,
    watch: Callable[[dict[str, Any]], object] = lambda _: None,
) -> dict[str, Any]:
    """`utilisation` is a share of the rate at which these devices multiply large matrices, measured here too.

    `mfu` is a share of their maker's rate, if that is known. `watch` is shown the result each time that it grows.
    With `profile`, one more step of each stage is traced into a folder there, for TensorBoard.
    """
    cluster.join(settings.hardware.host_timeout)
    arch = Base.find(base, weights=False).architecture
    trial = Trial.start(arch, settings.updated({"recipe": "paper"}))
    execution, chip = trial.placement.execution, chip_of(device_of(trial.placement.execution.mesh))
    peak = matmul_flops(execution.dtype) * execution.mesh.size
    rated = chip.flops * execution.mesh.size if chip and execution.dtype == jnp.bfloat16 else None
    measured: dict[str, Any] = {"base": str(base), "hardware": str(trial.placement), "matmul_flops": peak, "stages": {}}
    watch(measured)

    def timed(name: str, work: Callable[[], Any], tokens: int, flops: int) -> dict[str, Any]:
        with doing(f"compiling and timing {name}"):
            first, seconds = first_and_usual(work)
        if profile:
            with jax.profiler.trace(os.fspath(epath.Path(profile) / name)):
                jax.block_until_ready(work())
        rate = tokens / seconds
        shares = {"utilisation": rate * flops / peak, "mfu": rated and rate * flops / rated}
        return {"tokens_per_second": rate, **shares, "first_step_seconds": first}

    def timed_stage(name: str, trial: Trial, stage: CPT | SFT | RL) -> dict[str, Any]:
        assert stage.rows and stage.length
        step = trial.stepper(stage)
        row = {"rows": stage.rows, "length": stage.length}
        row |= timed(name, step, stage.rows * stage.length, trial.flops(stage))
        return row | {"knowledge_share": float(np.mean(step().get("knowledge_share", 1)))}

    for name in ("cpt", "sft", "rl"):
        measured["stages"][name] = timed_stage(name, trial, getattr(trial.settings, name))
        watch(measured)
    rows, flops = trial.placement.decode_batch, forward_flops(arch, _SAMPLED_TOKENS)
    measured["sampling"] = {"batch": rows} | timed("sampling", trial.sample, rows * _SAMPLED_TOKENS, flops)
    watch(measured)
    del trial  # Two models may not fit.
    trial = Trial.start(arch, settings.updated(_DEFAULT))
    measured["addressed_cpt"] = timed_stage("addressed_cpt", trial, trial.settings.cpt)
    watch(measured)
    return measured


@dataclasses.dataclass(frozen=True)
class Trial:
    """A random model on the devices, with the batch shapes of a corpus that fills each one's microbatch."""

    model: Decoder
    placement: Placement
    settings: Settings

    @classmethod
    def start(cls, arch: Architecture, settings: Settings) -> Self:
        settings = recipes.resolved(settings)
        placement = start(settings, arch)
        execution, shards = placement.execution, batch_shards(placement.execution.mesh)
        size = sizes.CorpusSize(total=64 * placement.device_tokens * shards, longest_block=256, opening=0)
        settings = recipes.recipe_of(settings).with_shapes(settings, arch, size, execution)
        with doing("drawing random weights"):
            model = random_decoder(arch, settings.experts, execution)
        if not settings.experts.gated:
            assert settings.cpt.rows and settings.cpt.length
            pieces = -(-settings.cpt.rows * settings.cpt.length // settings.addressing.piece_tokens)
            index = AddressTable(pieces, arch.vocab, min(settings.addressing.width, arch.embed), execution.mesh)
            model.address_table = jax.tree.map(
                lambda like: jnp.zeros(like.shape, like.dtype, device=like.sharding), index
            )
            model.address_table.vocabulary[...] += jnp.arange(arch.vocab)
        return cls(model, placement, settings)

    def flops(self, stage: CPT | SFT | RL) -> int:
        """For a token."""
        return update_flops(self.model.arch, self.settings.experts, self._example_length(stage), stage.trains)

    def layout(self, stage: CPT | SFT | RL) -> Layout:
        assert stage.rows and stage.length
        mesh, addressed = self.model.execution.mesh, self.model.address_table is not None
        return Layout(stage.rows, stage.length, mesh, self.placement.device_tokens, addressed=addressed)

    def batch(self, stage: CPT | SFT | RL) -> Batch:
        """Every token is a target. A row is one example, or with addresses a run of pieces."""
        layout, each = self.layout(stage), self._example_length(stage)
        numbers, positions = np.divmod(np.arange(layout.length), each)

        def row(number: int) -> Row:
            tokens = np.random.default_rng(number).integers(self.model.arch.vocab, size=layout.length).tolist()
            whole = single_row(examples.dca_view(tokens, 1.0, 1.0, route=1 + number % self.model.experts.count))
            addresses = 1 + number * (layout.length // each) + numbers
            pieces = {"segment_ids": 1 + numbers, "positions": positions, "address": addresses}
            return whole | pieces if layout.addressed else whole

        batch = layout.assemble({number: row(number) for number in layout.local_rows()}, ["advantages"])
        if isinstance(stage, RL):
            return with_old_log_probs(self.model, batch.replace(advantages=batch.weights), stage.temperature)
        return batch

    def stepper(self, stage: CPT | SFT | RL) -> Callable[[], Any]:
        """Each call takes one update, and returns its metrics."""
        model, batch = self.model, self.batch(stage)
        model.backend.drop_decoding_copies()
        name = type(stage).__name__.lower()
        still: Any = {name: dataclasses.replace(stage, **_STILL)}
        goal = recipes.recipe_of(self.settings).objective(dataclasses.replace(self.settings, **still), name)
        update, state = make_update(model, goal), initial_optimizer(model, goal)
        params, frozen = nnx.state(model, goal.trainable, ...)

        def step() -> Any:
            nonlocal params, state
            params, state, metrics = update(params, state, frozen, batch)
            nnx.update(model, params)  # The model's own were donated.
            return metrics

        return step

    def sample(self) -> list[list[int]]:
        vocab = self.model.arch.vocab
        prompts = [[row % vocab] for row in range(self.placement.decode_batch)]
        return generate(self.model, prompts, _SAMPLED_TOKENS, Rules.of([vocab], temperature=1.0))

    def _example_length(self, stage: CPT | SFT | RL) -> int:
        return (stage.length or 0) if self.model.address_table is None else self.settings.addressing.piece_tokens


def matmul_flops(dtype: jax.typing.DTypeLike) -> float:
    side = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)
    return 2 * side**3 / first_and_usual(lambda: jnp.matmul(matrix, matrix))[1]


def first_and_usual(work: Callable[[], Any]) -> tuple[float, float]:
    """The seconds of the first call, which compiles, and the median of later ones."""

    def once() -> float:
        began = time.perf_counter()
        jax.block_until_ready(work())
        return time.perf_counter() - began

    first, _, *later = (once() for _ in range(2 + _REPEATS))
    return first, float(np.median(later))
