"""Takes up the devices of the job, for a model and its settings."""

import dataclasses

import jax

from ring_jax.config.settings import Settings
from ring_jax.console import warn
from ring_jax.model.config import Architecture
from ring_jax.model.kernel_check import kernel_fault
from ring_jax.placement.devices import Placement, place
from ring_jax.placement.mesh_choice import fitted
from ring_jax.platform import hosts


def start(settings: Settings, arch: Architecture) -> Placement:
    """The kernel has never run on a TPU in this project's tests, so it is trusted only once it has been checked."""
    placement = place(fitted(settings, arch, jax.devices()), settings.experts)
    if placement.execution.attention == "xla":
        return placement
    if fault := next(filter(None, hosts.exchange(kernel_fault(arch, placement.execution))), None):
        warn(
            f"THE ATTENTION KERNEL IS WRONG ON THIS HARDWARE: {fault}. Going on with XLA attention, which is slower "
            "and needs more memory. Please report this, with the TPU type and the versions of jax and libtpu."
        )
        return dataclasses.replace(placement, execution=dataclasses.replace(placement.execution, attention="xla"))
    return placement
