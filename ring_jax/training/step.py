"""`Stage`, and the one jitted update that every stage runs."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from ring_jax.data.batch import Batch
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.run.checkpoints import EVERYTHING, Stored
from ring_jax.training.losses import LossFn, Metrics


class BatchSource(Protocol):
    def draw(self, model: Decoder) -> tuple[list[Any], dict[str, Any]]:
        """The batches of some updates, and figures or text to log. Checkpoints fall between draws.

        A source that gives no batch has nothing left to teach, and the stage ends.
        """

    def get_state(self) -> Any: ...

    def set_state(self, state: Any) -> None: ...


@dataclasses.dataclass(frozen=True)
class Table:
    """A parameter with a row for each unit or piece. A step reads and writes only the rows that its batch names."""

    name: str
    renumbered: Callable[[Any, int], tuple[jax.Array | None, Any]]
    """Given a batch and the table's length: those rows, padded with that length, and the batch in terms of them."""


@dataclasses.dataclass(frozen=True)
class Objective:
    """The part of a stage that is compiled. It needs no data."""

    trainable: nnx.filterlib.Filter
    routing: Routing
    loss: LossFn
    optimizer: optax.GradientTransformation
    table: Table | None = None
    """The optimiser must keep no state for its rows."""


@dataclasses.dataclass(frozen=True)
class EarlyStopping:
    batches: Sequence[Batch]
    every: int
    patience: int


@dataclasses.dataclass(frozen=True)
class Stage:
    """Everything that differs between CPT, SFT, RL and the training of RING's rivals."""

    name: str
    objective: Objective
    batches: BatchSource
    steps: int
    early_stopping: EarlyStopping | None = None
    check: Callable[[Decoder], dict[str, Any] | None] | None = None
    """Raises `RingError` if the trained model is not worth going on with. What it returns is kept with the stage."""
    stored: Stored = EVERYTHING
    before_step: Mapping[int, Callable[[Decoder], None]] = dataclasses.field(default_factory=dict)
    """Changes to the model, each by the number of steps that come before it."""


def optimizer_shapes(model: Decoder, objective: Objective) -> optax.OptState:
    """The optimiser's state as shapes. Moments are sharded like their parameters."""
    params = nnx.state(model, objective.trainable)
    by_path = dict(jax.tree.leaves_with_path(shardings_of(params)))

    def placed(path: jax.tree_util.KeyPath, state: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        own = (by_path[path[start:]] for start in range(len(path)) if path[start:] in by_path)
        sharding = next(own, NamedSharding(model.execution.mesh, PartitionSpec()))
        return jax.ShapeDtypeStruct(state.shape, state.dtype, sharding=sharding)

    return jax.tree.map_with_path(placed, jax.eval_shape(objective.optimizer.init, params))


def initial_optimizer(model: Decoder, objective: Objective) -> optax.OptState:
    shardings = shardings_of(optimizer_shapes(model, objective))
    return jax.jit(objective.optimizer.init, out_shardings=shardings)(nnx.state(model, objective.trainable))


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def make_update(model: Decoder, objective: Objective) -> jax.stages.Wrapped:
    """`update(params, optimizer state, frozen, batch) -> (params, optimizer state, metrics)`.

    Gradients exist only for `params`. An update that is not finite is skipped, and counted in `skipped`.
    """
    graph, params = nnx.graphdef(model), nnx.state(model, objective.trainable)

    def update(
        params: nnx.State, state: optax.OptState, frozen: nnx.State, batch: Batch
    ) -> tuple[nnx.State, optax.OptState, Metrics]:
        def loss(params: nnx.State, microbatch: Batch) -> tuple[jax.Array, Metrics]:
            value, metrics = objective.loss(nnx.merge(graph, params, frozen), microbatch, objective.routing)
            return value, metrics | {"loss": value}

        gradients, metrics = _accumulate(functools.partial(jax.grad(loss, has_aux=True), params), batch)
        norm = optax.tree_utils.tree_norm(gradients)
        with jax.named_scope("optimizer"):
            updates, new_state = objective.optimizer.update(gradients, state, params)
        finite = jnp.isfinite(norm) & jnp.isfinite(metrics["loss"])
        params, state = jax.tree.map(
            lambda new, old: jnp.where(finite, new, old),
            (optax.apply_updates(params, updates), new_state),
            (params, state),
        )
        return params, state, metrics | {"gradient_norm": norm, "skipped": ~finite, "tokens": batch.size}

    def update_rows(params: nnx.State, state: optax.OptState, frozen: nnx.State, batch: Any) -> tuple:
        table = objective.table
        assert table

        def on_table(change: Callable[..., jax.Array], *trees: Any) -> Any:
            return jax.tree.map_with_path(lambda path, *own: change(*own) if is_table(path) else own[0], *trees)

        def is_table(path: jax.tree_util.KeyPath) -> bool:
            return table.name in jax.tree_util.keystr(path)

        [whole] = (x for path, x in jax.tree.leaves_with_path(params) if is_table(path))
        rows, batch = table.renumbered(batch, len(whole))
        rows = jnp.full(1, len(whole)) if rows is None else rows
        some = on_table(lambda x: x.at[rows].get(mode="fill", fill_value=0), params)
        some, state, metrics = update(some, state, frozen, batch)
        return on_table(lambda new: whole.at[rows].set(new, mode="drop"), some), state, metrics

    replicated = NamedSharding(model.execution.mesh, PartitionSpec())
    out_shardings = shardings_of(params), shardings_of(optimizer_shapes(model, objective)), replicated
    options = model.backend.compiler_options or None
    return jax.jit(
        update_rows if objective.table else update,
        donate_argnums=(0, 1),
        out_shardings=out_shardings,
        compiler_options=options,
    )


@functools.partial(jax.jit, static_argnames=("loss", "routing"))
def measure(model: Decoder, batch: Batch, loss: LossFn, routing: Routing) -> tuple[jax.Array, jax.Array]:
    """A batch's loss, and the weight that it is a mean over."""
    return _accumulate(lambda microbatch: loss(model, microbatch, routing)[0], batch), batch.weights.sum()


def mean_loss(model: Decoder, batches: Sequence[Batch], loss: LossFn, routing: Routing) -> float:
    results = [jax.device_get(measure(model, batch, loss, routing)) for batch in batches]
    return float(sum(value * weight for value, weight in results) / sum(weight for _, weight in results))


def _accumulate(function: Callable[[Batch], Any], batch: Batch) -> Any:
    """Sums `function` over the microbatches."""
    batch = batch.normalised()
    first = jax.tree.map(lambda x: x[0], batch)
    if len(batch.weights) == 1:  # No accumulator, which is as large as the gradients.
        return function(first)
    function = jax.jit(function)  # Traced once, for its shapes and for the loop.
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, first))
    return jax.lax.scan(lambda total, one: (jax.tree.map(jnp.add, total, function(one)), None), zeros, batch)[0]
