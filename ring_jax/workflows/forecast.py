"""How long the training that is left should take, from its arithmetic and a quick timing of these devices."""

import time
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from ring_jax.data.streams import Streams
from ring_jax.model import costs
from ring_jax.model.config import Architecture, Execution
from ring_jax.model.index import FINDER_WIDTH
from ring_jax.training.finder import WORDS
from ring_jax.workflows.settings import Settings

# Of the rate of one large product, the share that a step reaches; and the seconds that compiling a stage takes.
_EFFICIENCY = {"cpu": 0.55}
_ACCELERATOR_EFFICIENCY, _COMPILING, _LEAST_STEP = 0.3, 20, 0.02
_DECODING_COST = 2.0
"""Beside the same arithmetic in a step."""


def stage_flops(
    settings: Settings, arch: Architecture, tokens: int, units: int, vocabulary: int, cached: bool
) -> dict[str, float]:
    """For settings that have been filled in, and a corpus of this many tokens, of `vocabulary` kinds."""
    addressing, experts, flops = settings.addressing, settings.experts, {}
    for name in ("cpt", "sft", "rl"):
        stage = getattr(settings, name)
        flops[name] = (
            stage.steps * stage.rows * stage.length * costs.update_flops(arch, experts, stage.length, stage.trains)
        )
    cpt, forward = settings.cpt, costs.forward_flops(arch, 0)
    assert cpt.steps is not None and cpt.rows and cpt.length and settings.rl.length
    trained = cpt.steps * cpt.rows * cpt.length
    below = 2 * experts.layers(arch).start * costs.layer_parameters(arch)
    flops["cpt"] -= cached * below * (trained - tokens) + addressing.alone * trained * 4 * arch.embed * (
        arch.vocab - vocabulary
    )
    flops["rl"] *= 1 + _DECODING_COST
    if addressing.enabled:
        finder = (settings.sft.steps or 0) * addressing.questions * WORDS * 4 * FINDER_WIDTH * units
        flops["sft"] = finder + flops["sft"] * bool(addressing.single_pass)
        if cpt.steps and addressing.repair_steps:  # About half of those steps are used.
            flops["cpt"] *= 1 + addressing.repair_steps / 2 / cpt.steps
            flops["cpt"] += _DECODING_COST * forward * tokens
    return flops


def seconds_left(
    settings: Settings,
    arch: Architecture,
    streams: Streams,
    execution: Execution,
    cache_tokens: int,
    done: Mapping[str, int],
) -> dict[str, float]:
    """`done` has the stages that are left, with the steps that each has taken."""
    directory, units = streams.directory, streams.shape.units
    tokens = units * streams.shape.longest_block if directory is None else int(directory.lengths.sum())
    vocabulary = arch.vocab if directory is None else len(directory.vocabulary)
    flops = stage_flops(settings, arch, tokens, units, vocabulary, cached=tokens <= cache_tokens)
    platform = execution.mesh.devices.flat[0].platform
    devices = 1 if platform == "cpu" else execution.mesh.size  # CPU devices share their cores.
    rate = _product_rate(execution.dtype) * devices * _EFFICIENCY.get(platform, _ACCELERATOR_EFFICIENCY)
    steps = {name: getattr(settings, name).steps for name in done}
    return {
        name: _COMPILING + max(flops[name] / rate, _LEAST_STEP * steps[name]) * max(1 - done[name] / steps[name], 0.1)
        for name in done
        if steps[name]
    }


def in_words(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{minutes / 60:.1f} hours" if minutes >= 120 else f"{minutes} minute{'s' * (minutes > 1)}"


def _product_rate(dtype: jax.typing.DTypeLike) -> float:
    side = 1024 if jax.default_backend() == "cpu" else 8192
    matrix, times = jnp.ones((side, side), dtype, device=jax.local_devices()[0]), []
    for _ in range(4):
        began = time.perf_counter()
        jax.block_until_ready(matrix @ matrix)
        times.append(time.perf_counter() - began)
    return 2 * side**3 / min(times)
