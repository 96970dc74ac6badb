"""Joins the processes of a job into one JAX program."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import hardware_utils, xla_bridge

from ring_jax import console
from ring_jax.errors import HostLost, RingError, require

_ADDRESS, _COUNT, _INDEX = "JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID"
_MOST_HEARTBEAT_SECONDS = 100
# By default XLA compiles and times dozens of kernels for each shape of matrix product, before the first step.
_GPU_FLAGS = {"xla_gpu_enable_triton_gemm": "false", "xla_gpu_autotune_level": "0"}


def join(timeout: int) -> None:
    """Waits up to `timeout` seconds for the other hosts, if the environment names some or this is a TPU pod."""
    named = _named_place()
    if hardware_utils.has_visible_nvidia_gpu():
        os.environ["XLA_FLAGS"] = with_gpu_flags(os.environ.get("XLA_FLAGS", ""))
    if not jax.distributed.is_initialized() and (named or _may_be_a_pod()):
        if xla_bridge.backends_are_initialized():
            require(
                not named and jax.process_count() == 1,
                "JAX was used before the hosts were joined. Call jax.distributed.initialize() first.",
            )
        else:
            _initialize(named, timeout)
    if jax.process_index():
        console.silence()


def with_gpu_flags(flags: str) -> str:
    """The user's own stand. XLA reads them once, when JAX is first used."""
    if flags.strip()[:1] not in ("", "-"):  # The name of a file of flags.
        return flags
    return " ".join([*(f"--{name}={value}" for name, value in _GPU_FLAGS.items() if name not in flags), flags]).strip()


def _named_place() -> dict[str, Any]:
    """An address alone leaves the rest to JAX, which knows Slurm and Open MPI."""
    address, count, index = map(os.environ.get, (_ADDRESS, _COUNT, _INDEX))
    if count is None and index is None:
        return {"coordinator_address": address} if address else {}
    require(
        address and ":" in address and (count or "").isdigit() and (index or "").isdigit(),
        f"To run on several hosts, set all of {_ADDRESS} (HOST:PORT), {_COUNT} and {_INDEX} (counted from 0).",
    )
    return {
        "coordinator_address": address,
        "num_processes": int(str(count)),
        "process_id": int(str(index)),
        "cluster_detection_method": "deactivate",
    }


def _may_be_a_pod() -> bool:
    """Detection asks the cloud's metadata server, so it is tried only where there are chips."""
    alone = "," not in os.environ.get("TPU_WORKER_HOSTNAMES", ",")
    wanted = "tpu" in (jax.config.values["jax_platforms"] or "tpu")
    return wanted and not alone and hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0


def _initialize(place: dict[str, Any], timeout: int) -> None:
    def give_up() -> None:
        console.console.print(
            f"Error: Not every host joined within {timeout} seconds. The same command must run on all of them (with "
            f"gcloud, --worker=all), and each must reach {place.get('coordinator_address', 'the first host')}. "
            "To wait longer, raise Hardware.host_timeout."
        )
        os._exit(2)

    # At its own deadline XLA aborts the process, so this one comes sooner.
    alarm = threading.Timer(timeout, give_up)
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM between stages.
    alarm.start()
    try:
        jax.distributed.initialize(
            **place,
            initialization_timeout=timeout + 60,
            heartbeat_timeout_seconds=min(timeout, _MOST_HEARTBEAT_SECONDS),
        )
    except ValueError as error:
        if place:  # Otherwise these are chips that belong to no cluster.
            raise RingError(f"Cannot join the other hosts ({error}). Check {_COUNT} and {_INDEX}.") from None
    finally:
        alarm.cancel()


@contextlib.contextmanager
def explaining_failures() -> Iterator[None]:
    """Names the cause of the two failures that XLA reports at length."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise RingError(
                f"The devices ran out of memory ({str(error).splitlines()[0][:300]}). Lower Hardware.device_tokens or "
                "Hardware.decode_batch, or use more devices. `ring plan` tells what fits."
            ) from error
        if jax.distributed.is_initialized() and "gloo" in str(error).lower():
            raise HostLost(
                "Another host has stopped answering. Run the same command on all of them to resume."
            ) from error
        raise
