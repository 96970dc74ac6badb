"""Which backend an execution gets."""

from ring_jax.model.backends.cpu import OneCPU
from ring_jax.model.backends.generic import Backend
from ring_jax.model.backends.gpu import GPU
from ring_jax.model.config import ACTIVATIONS, Execution
from ring_jax.parallel.sharding import device_of


def backend(execution: Execution, activation: str = "silu") -> Backend:
    """The activation is that of the MLPs that it is to compute, if any."""
    if execution.kernels == "gpu":
        return GPU(execution, ACTIVATIONS[activation])
    mesh = execution.mesh
    return (OneCPU if mesh.size == 1 and device_of(mesh).platform == "cpu" else Backend)(
        execution, ACTIVATIONS[activation]
    )
