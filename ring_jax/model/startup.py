"""Takes up the devices of the job, for a model and its settings."""

import functools

import jax

from ring_jax.console import doing, say, warn
from ring_jax.model.config import Architecture
from ring_jax.model.kernel_check import kernel_fault
from ring_jax.parallel import gpus, hosts
from ring_jax.parallel.devices import Placement, place
from ring_jax.parallel.mesh_choice import fitted
from ring_jax.parallel.room import require_room
from ring_jax.settings import Settings

_LONGEST_USUAL_ROW = 2048


def start(settings: Settings, arch: Architecture) -> Placement:
    """The kernels have run on few kinds of chip, so they are trusted only once they have been checked on this one."""
    if jax.default_backend() == "cpu":
        _warn_of_an_idle_gpu()
    require_room(settings, arch, training=False)
    placement = place(fitted(settings, arch, jax.devices()), settings.experts)
    if placement.execution.attention == "xla":
        if jax.default_backend() == "gpu" and settings.hardware.attention is None:
            say(
                f"The kernels need an NVIDIA GPU from Ampere on, so this {jax.devices()[0].device_kind} runs XLA "
                "alone, which is slower and needs more memory."
            )
        return placement
    lengths = (stage.length or _LONGEST_USUAL_ROW for stage in (settings.cpt, settings.sft, settings.rl))
    length = 0 if placement.execution.interprets else max(lengths)
    with doing("checking the kernels against XLA"):
        fault = next(filter(None, hosts.exchange(kernel_fault(arch, placement.execution, length))), None)
    if fault:
        warn(
            f"A PALLAS KERNEL IS WRONG ON THIS HARDWARE: {fault}. Going on with XLA alone, which is slower and needs "
            "more memory. If the device does not recover, run again with --gin.Hardware.attention=xla, which tries no "
            "kernel. Please report this, with the type of chip and the version of jax."
        )
        return start(settings.updated({"hardware": {"attention": "xla"}}), arch)
    return placement


@functools.cache
def _warn_of_an_idle_gpu() -> None:
    if name := gpus.present():
        asked = jax.config.values["jax_platforms"] or ""
        fix = "Unset JAX_PLATFORMS" if asked.startswith("cpu") else "Install JAX's CUDA support: pip install '.[cuda]'"
        warn(
            f"This machine has a GPU ({name}) that JAX is not using, so the CPU will do the work, far more slowly. "
            f"{fix}. To use the CPU without this warning, set CUDA_VISIBLE_DEVICES=-1."
        )
