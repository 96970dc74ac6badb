"""The default recipe's CPT, as a `Stage`: each piece is learned from its address, and then checked and mended."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import optax

from ring_jax.data.batch import Batch, Layout
from ring_jax.data.directory import Directory
from ring_jax.data.packing import PackedBatches
from ring_jax.data.streams import Streams
from ring_jax.model import grids
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.model.merging import experts_of
from ring_jax.model.weights import named
from ring_jax.parallel.devices import Placement
from ring_jax.run.checkpoints import Held
from ring_jax.settings.default_recipe import Addressing
from ring_jax.settings.training import CPT
from ring_jax.training.activations import CachedBelowExperts
from ring_jax.training.losses import RecitalLoss
from ring_jax.training.optimizer import by_name, make_optimizer
from ring_jax.training.repair import Repairing
from ring_jax.training.step import BatchSource, Objective, Stage, Table

_TEMPERATURE = 1.5
"""Of the loss. Above 1, the right token is pushed further ahead of the others."""
_REPAIR_RATES = 0.04, 0.01
"""The first and the last. Steps of one length would swing for ever across a hard piece's narrow valley."""
_BEFORE_ROUNDING = 0.9
"""The share of the steps in which the experts learn. In the rest, the addresses make up for their rounding."""


def _expert_steps(settings: CPT, addressing: Addressing) -> int:
    return math.ceil((settings.steps or 0) * (_BEFORE_ROUNDING if addressing.compact else 1))


def _round_the_experts(model: Decoder) -> None:
    for name, grid in grids.grids_of(model).items():
        if name in CPT.trains:
            param = getattr(experts_of(model), name)
            param.set_raw_value(jax.device_put(grid.nearest(param[...]), param[...].sharding))


def objective(settings: CPT, addressing: Addressing) -> Objective:
    """An address is seldom in a batch, so it keeps no moments, which would be stale by its next turn."""
    steps = max(settings.steps or 0, 1)

    def address_step(count: jax.Array) -> jax.Array:
        falling = jnp.maximum(addressing.learning_rate * (1 - count / steps), 0)
        mending = optax.linear_schedule(*_REPAIR_RATES, max(addressing.repair_steps or 0, 1), steps)
        return -jnp.where(count < steps, falling, mending(count))

    def of_length_one(gradients: optax.Updates, _: optax.Params | None) -> optax.Updates:
        return jax.tree.map(lambda g: g / jnp.linalg.norm(g, axis=-1, keepdims=True).clip(1e-18), gradients)

    def to_the_grid(changes: optax.Updates, old: optax.Params | None) -> optax.Updates:
        return jax.tree.map(lambda change, x: grids.of_addresses(x.shape[1]).nearest(x + change) - x, changes, old)

    addresses = optax.chain(optax.stateless(of_length_one), optax.scale_by_schedule(address_step))
    if addressing.compact:
        addresses = optax.chain(addresses, optax.stateless(to_the_grid))
    experts = make_optimizer(dataclasses.replace(settings, steps=_expert_steps(settings, addressing)), b1=0.8)
    optimizer, table = by_name(addresses=addresses, experts=experts), Table("addresses", Batch.renumbered)
    return Objective(
        named(*CPT.trains, "addresses"), Routing.RECITE_BY_ROW, RecitalLoss(_TEMPERATURE), optimizer, table
    )


def layout_of(settings: CPT, directory: Directory, placement: Placement) -> Layout:
    assert settings.rows and settings.length
    shape = settings.rows, settings.length, placement.execution.mesh, placement.device_tokens
    return Layout(*shape, tuple(directory.prompt[:-1].tolist()), None, addressed=True, longest=directory.piece_tokens)


def stage(
    streams: Streams, settings: CPT, addressing: Addressing, placement: Placement, cache_tokens: int, workers: int = 0
) -> Stage:
    """Each expert has rows of its own in a batch."""
    assert streams.directory is not None
    steps, layout = settings.steps or 0, layout_of(settings, streams.directory, placement)
    batches: BatchSource = PackedBatches([one.items for one in streams.reciting()], layout, workers)
    cache, check, repair_steps = None, None, (addressing.repair_steps or 0) if steps else 0
    if streams.directory.lengths.sum() <= min(cache_tokens, steps * layout.rows * layout.room):
        batches = cache = CachedBelowExperts(batches, streams.pieces, layout, True)
    if repair_steps:
        batches = repairing = Repairing(batches, streams, layout, steps, repair_steps, cache)
        check = functools.partial(repairing.report, least_share=settings.required_gain)
    rounding = {_expert_steps(settings, addressing): _round_the_experts} if addressing.compact else {}
    stored = Held((*CPT.trains, "addresses"))
    return Stage(
        "cpt",
        objective(settings, addressing),
        batches,
        steps + repair_steps,
        check=check,
        stored=stored,
        before_step=rounding,
    )
