"""How long the training that is left should take, from its arithmetic and a quick timing of these devices."""

import time
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from ring_jax.data.streams import Streams
from ring_jax.model import costs
from ring_jax.model.config import Architecture, Execution
from ring_jax.recipes import recipe_of
from ring_jax.settings import Settings

INPUT_RATE = 400_000
"""The tokens of batches that a core makes in a second, which `benchmarks/input_pipeline.py` measures."""
_CPU_EFFICIENCY, _CHIP_EFFICIENCY = 0.75, 0.3
"""The share of one large product's rate that a step reaches."""
_COMPILING, _LEAST_STEP = 10, 0.02  # In seconds.
_CHECK_COST, _ROLLOUT_COST = 0.5, 5  # For a token, beside an update.


def seconds_left(
    settings: Settings,
    arch: Architecture,
    streams: Streams,
    execution: Execution,
    cache_tokens: int,
    done: Mapping[str, int],
) -> dict[str, float]:
    """`done` has the stages that are left, with the steps that each has taken."""
    platform = execution.mesh.devices.flat[0].platform
    devices = 1 if platform == "cpu" else execution.mesh.size  # CPU devices share their cores.
    rate = _product_rate(execution.dtype) * devices * (_CPU_EFFICIENCY if platform == "cpu" else _CHIP_EFFICIENCY)
    recipe, seconds = recipe_of(settings), {}
    cores = jax.process_count() * max(settings.hardware.input_workers, 1)
    for name, taken in done.items():
        stage, is_packed = getattr(settings, name), name in recipe.PACKED
        if not stage.steps:
            continue
        flops: float = stage.steps * recipe.step_flops(settings, arch, name, streams)
        if name == "rl" and is_packed:
            flops *= _ROLLOUT_COST
        if name == "cpt" and streams.directory is not None:
            flops = _with_cache_and_repairs(flops, settings, arch, int(streams.directory.lengths.sum()), cache_tokens)
        # With a small model on an accelerator, making a batch takes longer than the step.
        least = max(_LEAST_STEP, stage.rows * stage.length / (cores * INPUT_RATE) if is_packed else 0) * stage.steps
        seconds[name] = _COMPILING + max(flops / rate, least) * max(1 - taken / stage.steps, 0.1)
    return seconds


def _with_cache_and_repairs(
    flops: float, settings: Settings, arch: Architecture, tokens: int, cache_tokens: int
) -> float:
    """About a third of the steps for repairs are used."""
    cpt, repair = settings.cpt, settings.addressing.repair_steps or 0
    assert cpt.steps and cpt.rows and cpt.length
    below = 2 * settings.experts.layers(arch).start * costs.layer_parameters(arch) if tokens <= cache_tokens else 0
    each = flops / (cpt.steps * cpt.rows * cpt.length) - below
    return (cpt.steps + repair / 3) * cpt.rows * cpt.length * each + tokens * (
        below + (_CHECK_COST * each if repair else 0)
    )


def in_words(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{minutes / 60:.1f} hours" if minutes >= 120 else f"{minutes} minute{'s' if minutes > 1 else ''}"


def _product_rate(dtype: jax.typing.DTypeLike) -> float:
    side = 1024 if jax.default_backend() == "cpu" else 8192
    matrix, times = jnp.ones((side, side), dtype, device=jax.local_devices()[0]), []
    for _ in range(4):
        began = time.perf_counter()
        jax.block_until_ready(matrix @ matrix)
        times.append(time.perf_counter() - began)
    return 2 * side**3 / min(times)
