"""Which backend an execution gets."""

from ring_jax.model.backends.cpu import OneCPU
from ring_jax.model.backends.generic import Backend
from ring_jax.model.config import Execution


def backend(execution: Execution) -> Backend:
    mesh = execution.mesh
    return (OneCPU if mesh.size == 1 and mesh.devices.flat[0].platform == "cpu" else Backend)(execution)
