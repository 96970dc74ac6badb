"""Refuses a model that cannot fit, before its weights are fetched or read."""

import contextlib
import math
import os
import pathlib
import resource
from collections.abc import Sequence

import jax

from ring_jax.errors import require
from ring_jax.model import costs
from ring_jax.model.config import Architecture
from ring_jax.parallel.chips import GIB
from ring_jax.parallel.devices import chosen
from ring_jax.parallel.mesh_choice import memory_of
from ring_jax.settings import Settings

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_PROCESS_BYTES = GIB // 2


def host_memory() -> float:
    """The most that this process could get: the machine's, its container's, or what `ulimit` allows."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for file in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # It is not there, or says "max".
            limits.append(int(pathlib.Path(file).read_text()))
    return min(limit for limit in limits if limit > 0)


def require_room(
    settings: Settings, arch: Architecture, *, training: bool, devices: Sequence[jax.Device] | None = None
) -> None:
    """For resolved settings. It counts only weights and moments, so it never refuses a job that would have fitted."""
    devices = devices or jax.devices()
    wide = chosen(settings.hardware, settings.experts, devices).dtype == "float32"
    trained = costs.expert_parameters(arch, settings.experts, settings.cpt.trains) if training else 0
    needed = (4 if wide else 2) * costs.base_parameters(arch)
    needed += 4 * (costs.expert_parameters(arch, settings.experts) + 3 * trained)  # A gradient and two moments.
    if on_cpu := devices[0].platform == "cpu":
        room = (host_memory() - _PROCESS_BYTES) * jax.process_count()
    else:
        room = (memory_of(devices[0]) or math.inf) * len(devices)
    narrower = ", or halve its weights with --gin.Hardware.dtype=bfloat16" if wide else ""
    require(
        needed <= room,
        f"The base model needs at least {needed / GIB:,.1f} GiB to {'train' if training else 'answer'}, and "
        f"{'this machine has' if on_cpu else 'these devices have'} {room / GIB:,.1f} GiB for it. "
        f"Use a smaller model or larger hardware{narrower}.",
    )
