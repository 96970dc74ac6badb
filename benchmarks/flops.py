"""The compiled FLOPs of a layer's update on a TPU, with experts and without. It needs no TPU.

python -m benchmarks.flops

The compiler counts a loop's body once, so this is one layer's ratio, and a whole model's is nearer 1. It also counts
each of the two experts' `ragged_dot`s as if every token took it, where between them they take each token once.
"""

import re

import jax
from flax import nnx

from benchmarks.plans import QWEN3
from ring_jax.config.hardware import Hardware
from ring_jax.data.batch import Layout
from ring_jax.model.config import Architecture, Experts
from ring_jax.model.weights import abstract_decoder
from ring_jax.placement.ahead_of_time import devices_of
from ring_jax.placement.devices import place
from ring_jax.platform.tpus import Slice
from ring_jax.training.settings import CPT, SFT
from ring_jax.training.stages import objective
from ring_jax.training.step import make_update, optimizer_shapes

_LAYERS = Architecture.from_config(QWEN3["0.6B"] | {"num_hidden_layers": 2, "vocab_size": 256})
_RAGGED = re.compile(r'%ragged-dot\S* = .* custom-call\(.*"cost_estimate":\{"flops":"(\d+)"')


def _flops(stage: CPT | SFT, routed: bool) -> tuple[float, float]:
    """In all, and in `ragged_dot`s."""
    experts, goal = Experts(1, 1.0, routed), objective(stage)
    execution = place(Hardware(), experts, devices_of(Slice.named("v5e-1"))).execution
    model, batch = abstract_decoder(_LAYERS, experts, execution), Layout(1, 1024, execution.mesh, 1024).abstract()
    params, frozen = nnx.state(model, goal.trainable, ...)
    compiled = make_update(model, goal).lower(params, optimizer_shapes(model, goal), frozen, batch).compile()
    return (compiled.cost_analysis() or {})["flops"], sum(map(float, _RAGGED.findall(compiled.as_text() or "")))


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    for kind in (CPT, SFT):
        stage = kind(steps=1, learning_rate=1e-3, router_learning_rate=1e-3)
        (dense, _), (total, ragged) = _flops(stage, routed=False), _flops(stage, routed=True)
        print(f"{kind.__name__}: {(total - ragged / 2) / dense:.2f} times dense ({total / dense:.2f} as counted)")


if __name__ == "__main__":
    main()
