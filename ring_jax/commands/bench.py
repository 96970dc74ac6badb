"""`ring bench`: the speed of each stage's update, and of sampling, on the hardware at hand.

The steps are those of the paper's recipe, which need no corpus. The weights and tokens are random, so that
only a model's config is needed.
"""

import dataclasses
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import nnx

from ring_jax.config import defaults, recipe
from ring_jax.config.settings import Settings
from ring_jax.console import say
from ring_jax.data import examples
from ring_jax.data.batch import Layout
from ring_jax.data.packing import single_row
from ring_jax.decode.sampler import Rules, generate
from ring_jax.model.base import Base
from ring_jax.model.costs import forward_flops, update_flops
from ring_jax.model.decoder import Decoder
from ring_jax.model.weights import build
from ring_jax.placement.startup import start
from ring_jax.platform import cluster
from ring_jax.platform.sharding import batch_shards
from ring_jax.training.rollouts import with_old_log_probs
from ring_jax.training.settings import CPT, RL, SFT
from ring_jax.training.stages import objective
from ring_jax.training.step import initial_optimizer, make_update

_REPEATS = 5
_SAMPLED_TOKENS = 32


def bench(base: epath.PathLike, settings: Settings, profile: epath.PathLike | None = None) -> dict[str, Any]:
    """Utilisation is the share of the rate at which these devices multiply large matrices, measured here too.

    With `profile`, one more step of each stage is traced into a folder there, for TensorBoard.
    """

    def timed(name: str, work: Callable[[], Any]) -> float:
        seconds = _seconds(work)
        if profile:
            with jax.profiler.trace(os.fspath(epath.Path(profile) / name)):
                jax.block_until_ready(work())
        return seconds

    settings = recipe.resolved(settings.updated({"addressing": {"enabled": False, "single_pass": True}}))
    cluster.join(settings.hardware.host_timeout)
    arch = Base.find(base, weights=False).architecture
    placement = start(settings, arch)
    execution, shards = placement.execution, batch_shards(placement.execution.mesh)
    model = build(arch, settings.experts, execution, _random)
    peak = matmul_flops(execution.dtype) * execution.mesh.size
    # A corpus of the size that fills each device's microbatch.
    size = defaults.CorpusSize(total=64 * placement.device_tokens * shards, longest_block=256, opening=0)
    settings, stages = defaults.with_shapes(settings, arch, size, shards, execution.attention), {}
    for stage in (settings.cpt, settings.sft, settings.rl):
        assert stage.rows and stage.length
        name = type(stage).__name__.lower()
        say(f"Compiling and timing {name.upper()}.")
        layout = Layout(stage.rows, stage.length, execution.mesh, placement.device_tokens)
        rate = stage.rows * stage.length / timed(name, _stepper(model, dataclasses.replace(stage, steps=1), layout))
        utilisation = rate * update_flops(arch, settings.experts, stage.length, stage.trains) / peak
        stages[name] = {
            "rows": stage.rows,
            "length": stage.length,
            "tokens_per_second": rate,
            "utilisation": utilisation,
        }
        say(f"  {rate:,.0f} tokens/s")
    say("Compiling and timing the sampler.")
    prompts = [[0]] * placement.decode_batch
    seconds = timed(
        "sampling", lambda: generate(model, prompts, _SAMPLED_TOKENS, Rules.of([arch.vocab], temperature=1.0))
    )
    rate = len(prompts) * _SAMPLED_TOKENS / seconds
    utilisation = rate * forward_flops(arch, _SAMPLED_TOKENS) / peak
    sampling = {"batch": len(prompts), "tokens_per_second": rate, "utilisation": utilisation}
    return {"base": str(base), "hardware": str(placement), "matmul_flops": peak, "stages": stages, "sampling": sampling}


def _random(name: str, layers: range | None, like: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.jit(
        lambda: 0.02 * jax.random.normal(jax.random.key(0), like.shape, like.dtype), out_shardings=like.sharding
    )()


def _stepper(model: Decoder, stage: CPT | SFT | RL, layout: Layout) -> Callable[[], Any]:
    tokens = np.random.default_rng(0).integers(model.arch.vocab, size=layout.length).tolist()
    rows = dict.fromkeys(layout.local_rows(), single_row(examples.dca_view(tokens, 1.0, 1.0, route=1)))
    batch = layout.assemble(rows, ["advantages"])
    batch = with_old_log_probs(model, batch, stage.temperature) if isinstance(stage, RL) else batch
    goal = objective(stage)
    update = make_update(model, goal)
    params, frozen = nnx.state(model, goal.trainable, ...)
    state = initial_optimizer(model, goal)

    def step() -> Any:
        nonlocal params, state
        params, state, metrics = update(params, state, frozen, batch)
        nnx.update(model, params)  # The model's own were donated.
        return metrics

    return step


def matmul_flops(dtype: jax.typing.DTypeLike) -> float:
    side = 2048 if jax.default_backend() == "cpu" else 16384
    matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)
    return 2 * side**3 / _seconds(lambda: jnp.matmul(matrix, matrix))


def _seconds(work: Callable[[], Any]) -> float:
    """The median time, which leaves out the first calls' compilation."""

    def once() -> float:
        began = time.perf_counter()
        jax.block_until_ready(work())
        return time.perf_counter() - began

    return float(np.median([once() for _ in range(2 + _REPEATS)][2:]))
