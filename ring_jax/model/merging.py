"""Several sets of Knowledge Experts over one copy of the base weights: apart, or behind one router."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import MemoryExperts, Router
from ring_jax.model.weights import COPIES, abstract_decoder
from ring_jax.settings.experts import Experts

Rows = Float[np.ndarray, "layer expert embed"]


def experts_of(model: Decoder) -> MemoryExperts:
    assert model.upper.experts is not None
    return model.upper.experts


def on_same_base(model: Decoder, experts: Experts) -> Decoder:
    """A decoder that shares `model`'s frozen weights. Its experts are shapes, waiting to be filled."""
    twin = jax.tree.map(lambda leaf: leaf, model)
    twin.experts, twin.upper.experts = experts, experts_of(abstract_decoder(model.arch, experts, model.execution))
    return twin


def router_of(model: Decoder) -> Router:
    router = experts_of(model).router
    assert router is not None
    return router


def relative_rows(model: Decoder) -> Rows:
    """A router depends on nothing but these differences, so they can be moved from one router to another."""
    router = router_of(model)
    return np.asarray(router.knowledge_rows[...] - router.basic_row[...])


def merged(models: Sequence[Decoder], rows: Sequence[Rows | None]) -> Decoder:
    """All the models' experts, in order. `rows` are relative ones, to be used in place of a model's own."""
    if len(models) == 1:
        return models[0]
    count = sum(model.experts.count for model in models)
    whole = on_same_base(models[0], dataclasses.replace(models[0].experts, count=count))
    target = experts_of(whole)

    def joined(parts: list[Array], like: jax.ShapeDtypeStruct) -> Array:
        return jax.jit(lambda parts: jnp.concatenate(parts, axis=1), out_shardings=like.sharding)(parts)

    for name in COPIES:
        if (param := getattr(target, name)) is not None:
            param.set_raw_value(joined([getattr(experts_of(model), name)[...] for model in models], param.get_value()))
    if target.router is None:
        return whole
    basic = router_of(models[0]).basic_row[...]
    absolute = [basic + (relative_rows(model) if own is None else own) for model, own in zip(models, rows, strict=True)]
    if rows[0] is None:  # To the last bit.
        absolute[0] = router_of(models[0]).knowledge_rows[...]
    target.router.basic_row.set_raw_value(basic)
    target.router.knowledge_rows.set_raw_value(joined(absolute, target.router.knowledge_rows.get_value()))
    return whole
