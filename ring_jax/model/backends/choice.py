"""Which backend an execution gets."""

from ring_jax.model.backends.cpu import OneCPU
from ring_jax.model.backends.generic import Backend
from ring_jax.model.backends.gpu import GPU
from ring_jax.model.config import Execution
from ring_jax.platform.sharding import device_of


def backend(execution: Execution) -> Backend:
    if execution.kernels == "gpu":
        return GPU(execution)
    mesh = execution.mesh
    return (OneCPU if mesh.size == 1 and device_of(mesh).platform == "cpu" else Backend)(execution)
