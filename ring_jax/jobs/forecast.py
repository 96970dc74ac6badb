"""How long the training that is left should take, from its arithmetic and a quick timing of these devices."""

import time
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from ring_jax.config.settings import Settings
from ring_jax.data.directory import Directory
from ring_jax.data.streams import Streams
from ring_jax.jobs.estimates import INPUT_RATE
from ring_jax.model import costs
from ring_jax.model.config import Architecture, Execution

_CPU_EFFICIENCY, _CHIP_EFFICIENCY = 0.75, 0.3
"""The share of one large product's rate that a step reaches."""
_COMPILING, _LEAST_STEP = 10, 0.02  # In seconds.
_CHECK_COST, _ROLLOUT_COST = 0.5, 5  # For a token, beside an update.
_SEARCH_TOKENS = 10  # Likewise for a query, and the embedder's pass over it.
_LESSON_TOKENS = 450  # For a passage and its questions, in forward passes of one token.


def step_flops(settings: Settings, arch: Architecture, name: str, units: int) -> int:
    """Of one update of a stage whose shapes have been filled in."""
    stage, addressing = getattr(settings, name), settings.addressing
    if name != "cpt" and addressing.alone:
        reading, steps = settings.reading, max(stage.steps or 1, 1)
        lessons = 2 * reading.rl_questions if name == "rl" else reading.cases * (reading.steps or 0) / steps
        searches = addressing.questions if addressing.embedder and name == "sft" else 0
        return int((lessons * _LESSON_TOKENS + searches * _SEARCH_TOKENS) * costs.forward_flops(arch, 0))
    return stage.rows * stage.length * costs.update_flops(arch, settings.experts, stage.length, stage.trains)


def _cpt_flops(settings: Settings, arch: Architecture, directory: Directory, cache_tokens: int) -> float:
    """With addresses. About a third of the steps for repairs are used."""
    cpt, tokens, repair = settings.cpt, int(directory.lengths.sum()), settings.addressing.repair_steps or 0
    assert cpt.steps is not None and cpt.rows and cpt.length
    steps, each = cpt.steps + repair / 3, step_flops(settings, arch, "cpt", 0) / (cpt.rows * cpt.length)
    below = 0
    if settings.addressing.alone:
        below = 2 * settings.experts.layers(arch).start * costs.layer_parameters(arch) * (tokens <= cache_tokens)
        each -= below + 4 * arch.embed * (arch.vocab - len(directory.vocabulary))
    return steps * cpt.rows * cpt.length * each + tokens * (below + bool(repair) * _CHECK_COST * each)


def _input_seconds(settings: Settings, name: str) -> float:
    """To make a step's batch. With a small model on an accelerator, that takes longer than the step."""
    stage, cores = getattr(settings, name), jax.process_count() * max(settings.hardware.input_workers, 1)
    return stage.rows * stage.length / (cores * INPUT_RATE) if name == "cpt" or not settings.addressing.alone else 0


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
    seconds = {}
    for name, taken in done.items():
        if steps := getattr(settings, name).steps:
            flops: float = steps * step_flops(settings, arch, name, streams.shape.units)
            flops *= _ROLLOUT_COST if name == "rl" and not settings.addressing.alone else 1
            if name == "cpt" and streams.directory is not None:
                flops = _cpt_flops(settings, arch, streams.directory, cache_tokens)
            least = max(_LEAST_STEP, _input_seconds(settings, name)) * steps
            seconds[name] = _COMPILING + max(flops / rate, least) * max(1 - taken / steps, 0.1)
    return seconds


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
