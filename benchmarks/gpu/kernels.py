"""The kernels beside XLA's own operations.

python -m benchmarks.gpu.kernels BASE ROWS LENGTH [BINDING ...]
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.gpu.grouped import grouped_product
from ring_jax.commands.bench import first_and_usual
from ring_jax.model.attention import packed_kernel, xla_attention
from ring_jax.model.base import Base
from ring_jax.model.config import Architecture, Execution
from ring_jax.parallel import cluster
from ring_jax.parallel.devices import place
from ring_jax.settings.bindings import configure

_EXPERTS, _CALLS, _SHORT_EXAMPLE = 8, 10, 200


def _row(calls: int, name: str, ours: Callable, theirs: Callable, shapes: list[tuple[int, ...]], *given: Any) -> None:
    """`shapes` are of the inputs, and then of the output if gradients are wanted."""
    rng, times, results = np.random.default_rng(0), [], []
    arrays = [jnp.asarray(rng.standard_normal(shape, np.float32), jnp.bfloat16) for shape in shapes]
    for function in (ours, theirs):
        work = functools.partial(jax.jit(function), *arrays, *jax.device_put(given))
        times.append(first_and_usual(lambda work=work: [work() for _ in range(calls)])[1] / calls)  # type: ignore[misc]
        results.append([x.astype(jnp.float32) for x in jax.tree.leaves(work())])
    error = max(float(jnp.linalg.norm(x - y) / jnp.linalg.norm(y)) for x, y in zip(*results, strict=True))
    print(f"| {name} | {1e3 * times[0]:.2f} | {1e3 * times[1]:.2f} | {error:.2%} |", flush=True)


def _with_gradients(function: Callable, inputs: int) -> Callable:
    def both_ways(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        out, pull_back = jax.vjp(lambda *first: function(*first, *arrays[inputs + 1 :]), *arrays[:inputs])
        return out, *pull_back(arrays[inputs])

    return both_ways


def kernels(arch: Architecture, execution: Execution, rows: int, length: int) -> None:
    print("| milliseconds | the kernel | XLA | largest difference |\n| --- | --- | --- | --- |")
    row = functools.partial(_row, 1 if execution.interprets else _CALLS)
    rule: dict[str, Any] = {"sealed": True, "shared_prefix": 0}
    ours, theirs = (_with_gradients(functools.partial(f, **rule), 3) for f in (packed_kernel(execution), xla_attention))
    shapes: list[tuple[int, ...]] = [
        (rows, length, heads, arch.head_dim) for heads in (arch.heads, arch.kv_heads, arch.kv_heads, arch.heads)
    ]
    for each in (length, _SHORT_EXAMPLE):
        segments, places = np.divmod(np.tile(np.arange(length), (rows, 1)), each)
        row(f"DCA and its gradients, examples of {each:,}", ours, theirs, shapes, segments + 1, places >= each // 2)

    def ragged(x: jax.Array, matrices: jax.Array, groups: jax.Array) -> jax.Array:
        return jax.lax.ragged_dot(x, matrices, jnp.bincount(groups, length=_EXPERTS))

    grouped = functools.partial(grouped_product, interpret=execution.interprets)
    tokens, matrices = rows * length, (_EXPERTS, arch.embed, arch.mlp)
    groups = np.sort(np.random.default_rng(0).integers(_EXPERTS, size=tokens))
    shapes = [(tokens, arch.embed), matrices, (tokens, arch.mlp)]
    ours, theirs = _with_gradients(grouped, 2), _with_gradients(ragged, 2)
    row(f"a product and its gradients, over {_EXPERTS} experts", ours, theirs, shapes, groups)
    row("a product for 16 tokens that chose one of them", grouped, ragged, [(16, arch.embed), matrices], np.full(16, 3))


def main() -> None:
    base, rows, length, *bindings = sys.argv[1:]
    settings, arch = configure([], bindings), Base.find(base, weights=False).architecture
    cluster.join(settings.hardware.host_timeout)
    placement = place(settings.hardware, settings.experts, jax.devices()[:1])
    if placement.execution.kernels != "gpu":
        sys.exit(f"This is {placement}. To rehearse there, give --gin_param \"Hardware.attention = 'interpret_gpu'\".")
    kernels(arch, placement.execution, int(rows), int(length))
    print(f"\nhardware: {placement}")


if __name__ == "__main__":
    main()
