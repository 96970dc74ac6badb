"""Compiles the kernels, with their gradients, for each kind of card. It needs the extra `cuda`, and no GPU.

python -m benchmarks.gpu.cards [--dtype float32] [--card L4]

Triton's own faults, and tiles that overflow shared memory, show here and not in the interpreter or in lowering.
"""

import argparse
import functools
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp

from benchmarks.gpu.described import CARDS, devices_of
from pallas_kernels import dual_causal_attention
from pallas_kernels.gpu.grouped import grouped_product
from ring_jax.parallel.sharding import make_mesh

_ROW = 1, 1024
_Case = tuple[Callable[..., jax.Array], list[tuple[int, ...]], list[tuple[tuple[int, ...], str]]]
"""A function, the shapes of the inputs that have gradients, and the shapes and types of the others."""


def _attention(width: int) -> _Case:
    """With the mask that has most to it."""
    function = functools.partial(dual_causal_attention, platform="gpu", shared_prefix=3, window=300)
    return function, [(*_ROW, heads, width) for heads in (6, 2, 2)], [(_ROW, "int32"), (_ROW, "bool")]


def _product(rows: int, matrices: tuple[int, int, int]) -> _Case:
    return grouped_product, [(rows, matrices[1]), matrices], [((rows,), "int32")]


_CASES = {
    **{f"heads of {width}": _attention(width) for width in (64, 128, 256)},
    "experts": _product(5000, (4, 576, 1536)),
    "decoding from a stack of over 4 GiB": _product(8, (72, 4096, 12288)),
}


def outcome(case: _Case, dtype: str, mesh: jax.sharding.Mesh) -> str:
    function, shapes, others = case
    like = functools.partial(jax.ShapeDtypeStruct, sharding=jax.NamedSharding(mesh, jax.P()))

    def both_ways(inputs: list[jax.Array], given: list[jax.Array]) -> tuple[jax.Array, ...]:
        out, pull_back = jax.vjp(lambda *inputs: function(*inputs, *given), *inputs)
        return out, *pull_back(out)

    arguments = [like(shape, jnp.dtype(dtype)) for shape in shapes], [like(*other) for other in others]
    try:
        with jax.set_mesh(mesh):
            jax.jit(both_ways).lower(*arguments).compile()
    except jax.errors.JaxRuntimeError as error:
        return "REFUSED: " + re.sub(r"[\s|]+", " ", str(error))[:120]
    return "compiles"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--card", choices=CARDS, action="append")
    args = parser.parse_args()
    meshes = {card: make_mesh({}, devices_of(card)) for card in args.card or CARDS}
    print(f"| {args.dtype} | {' | '.join(_CASES)} |\n|{' --- |' * (1 + len(_CASES))}")
    for card, mesh in meshes.items():
        print(f"| {card} | {' | '.join(outcome(case, args.dtype, mesh) for case in _CASES.values())} |", flush=True)


if __name__ == "__main__":
    main()
