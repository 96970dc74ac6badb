"""LoRA factors: making them, merging them, and putting them into a decoder."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ring_jax.model.decoder import Decoder
from ring_jax.model.layers import LowRank
from ring_jax.parallel.sharding import replicated

MLP = ("mlp.gate", "mlp.up", "mlp.down")
EVERY_PROJECTION = (*MLP, "attention.query", "attention.key", "attention.value", "attention.output")

Factors = dict[str, tuple[Array, Array]]
"""For each projection, A [layer, *batch, inputs, rank] and B [layer, *batch, rank, outputs]."""


def _place(layers: object, name: str) -> tuple[object, str]:
    module, _, attribute = name.partition(".")
    return getattr(layers, module), attribute


def initial(model: Decoder, names: Sequence[str], rank: int, seed: int) -> Factors:
    """As in PEFT: A is uniform within ±1/sqrt(inputs), and B is zero."""
    rng, factors = np.random.default_rng(seed), {}
    for name in names:
        inputs, outputs = getattr(*_place(model.upper, name)).shape[1:]
        a = rng.uniform(-1, 1, (model.arch.layers, inputs, rank)) / np.sqrt(inputs)
        factors[name] = a.astype(np.float32), np.zeros((model.arch.layers, rank, outputs), np.float32)
    return replicated(factors, model.execution.mesh)


def adapted(model: Decoder, factors: Factors, scale: float = 1.0) -> Decoder:
    """A decoder that shares `model`'s weights."""
    twin, split = jax.tree.map(lambda leaf: leaf, model), model.experts.layers(model.arch).start
    for layers, rows in ((twin.lower, slice(split)), (twin.upper, slice(split, None))):
        for name, (a, b) in factors.items() if layers else ():
            place = _place(layers, name)
            setattr(*place, LowRank(getattr(*place), a[rows], b[rows], scale))
    return twin


def factors_of(model: Decoder, names: Sequence[str]) -> Factors:
    def stacked(name: str, factor: str) -> Array:
        parts = [getattr(*_place(layers, name)) for layers in (model.lower, model.upper) if layers]
        return jnp.concatenate([getattr(part, factor)[...] for part in parts])

    return {name: (stacked(name, "factor_a"), stacked(name, "factor_b")) for name in names}


def summed(adapters: Sequence[Factors]) -> Factors:
    """The sum of the updates is one update of a higher rank."""
    return {
        name: (
            jnp.concatenate([one[name][0] for one in adapters], axis=-1),
            jnp.concatenate([one[name][1] for one in adapters], axis=-2),
        )
        for name in adapters[0]
    }


def averaged(adapters: Sequence[Factors]) -> Factors:
    """Of each factor apart, which is not the average of the updates."""
    return jax.tree.map(lambda *parts: sum(parts) / len(parts), *adapters)


def by_row(rows: Sequence[Factors]) -> Factors:
    """Gives them a batch axis. Lower ranks are filled with zeros."""

    def stacked(*parts: Array) -> Array:
        shape = np.max([part.shape for part in parts], axis=0)
        return jnp.stack([jnp.pad(part, [(0, more) for more in shape - part.shape]) for part in parts], axis=1)

    return jax.tree.map(stacked, *rows)


def mean_cosine(adapters: Sequence[Factors]) -> float:
    """Between different adapters' weight updates. Their factors would look alike, since all start from the same."""

    def inner(one: Factors, other: Factors) -> float:
        pairs = [(*one[name], *other[name]) for name in one]
        return sum(float(jnp.sum((a.mT @ c) * (b @ d.mT))) for a, b, c, d in pairs)

    products = np.array([[inner(one, other) for other in adapters] for one in adapters])
    lengths = np.sqrt(products.diagonal()).clip(1e-30)
    return float((products / np.outer(lengths, lengths))[np.triu_indices(len(adapters), 1)].mean())
