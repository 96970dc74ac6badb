"""A step's batch, and how its rows are laid out over microbatches and devices."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Bool, Float, Int

from ring_jax.model.experts import BASIC, NO_ROUTE
from ring_jax.parallel.sharding import batch_shards, sharding

Row = dict[str, np.ndarray]


class Batch(struct.PyTreeNode):
    tokens: Int[Array, "*microbatch row length"]
    positions: Int[Array, "*microbatch row length"]
    segment_ids: Int[Array, "*microbatch row length"]
    """Numbers the examples of a row from 1. Padding is 0."""
    is_context: Bool[Array, "*microbatch row length"]
    targets: Int[Array, "*microbatch row length"]
    weights: Float[Array, "*microbatch row length"]
    route: Int[Array, "*microbatch row length"]
    """The expert that each token should go to."""
    route_weights: Float[Array, "*microbatch row length"]
    advantages: Float[Array, "*microbatch row length"] | None = None
    old_log_probs: Float[Array, "*microbatch row length"] | None = None
    below_experts: Float[Array, "*microbatch row length embed"] | None = None
    """The states that reach the first layer with experts, where they have been cached."""
    address: Int[Array, "*microbatch row length"] | None = None
    """The number of each token's piece plus one, or 0."""
    shared_prefix: int = struct.field(pytree_node=False, default=0)
    """How many tokens at the start of each row are the template's opening, which all its examples see."""
    longest: int | None = struct.field(pytree_node=False, default=None)
    """As in `Layout`."""

    def normalised(self) -> Self:
        """Weights that sum to 1 over the whole batch, so that losses add up over microbatches."""
        return self.replace(
            weights=self.weights / self.weights.sum().clip(1e-9),
            route_weights=self.route_weights / self.route_weights.sum().clip(1e-9),
        )

    def renumbered(self, pieces: int) -> tuple[Array, Self]:
        """The pieces that it has, and the batch with its addresses numbered among those."""
        assert self.address is not None
        own = jnp.where(self.address > 0, self.address - 1, pieces)
        rows = jnp.unique(own, size=min(own.size, pieces), fill_value=pieces)
        return rows, self.replace(address=jnp.where(self.address > 0, 1 + jnp.searchsorted(rows, own), 0))

    @property
    def size(self) -> Array:
        return jnp.sum(self.segment_ids > 0)


_DTYPES = {
    "tokens": np.int32,
    "positions": np.int32,
    "segment_ids": np.int32,
    "is_context": np.bool_,
    "targets": np.int32,
    "weights": np.float32,
    "route": np.int32,
    "route_weights": np.float32,
}


@dataclasses.dataclass(frozen=True)
class Layout:
    """`rows` and `length` belong to the experiment; the rest depends on the hardware. Empty rows fill any gap."""

    rows: int
    length: int
    mesh: Mesh
    device_tokens: int
    """The most tokens that one device takes in one microbatch, unless a single row is longer."""
    opening: tuple[int, ...] = ()
    opening_route: int | None = NO_ROUTE
    """None gives it the route of the row's first example."""
    addressed: bool = False
    longest: int | None = None
    """Promises that no example has context, or more tokens than this. Attention can then skip most of a row."""

    def _dtypes(self, extra: Sequence[str]) -> dict[str, Any]:
        return (
            _DTYPES | dict.fromkeys(extra, np.float32) | dict.fromkeys(["address"] if self.addressed else [], np.int32)
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        shards = batch_shards(self.mesh)
        each = -(-self.rows // shards)
        at_once = max(n for n in range(1, max(1, self.device_tokens // self.length) + 1) if each % n == 0)
        return each // at_once, at_once * shards, self.length

    @property
    def room(self) -> int:
        """The tokens of a row that examples can use."""
        return self.length - len(self.opening)

    @property
    def _sharding(self) -> NamedSharding:
        return sharding(self.mesh, self.shape, (None, "batch", None))

    def local_rows(self) -> list[int]:
        """The rows that this host's devices hold."""
        numbers = np.arange(self.shape[0] * self.shape[1]).reshape(self.shape[:2])
        held = self._sharding.addressable_devices_indices_map(self.shape).values()
        return sorted({int(row) for index in held if index for row in numbers[index[:2]].flat if row < self.rows})

    def assemble(self, rows: Mapping[int, Row], extra: Sequence[str] = ()) -> Batch:
        """Puts this host's packed rows on its devices, each behind the opening. `extra` names more float fields."""
        start = len(self.opening)
        dtypes = self._dtypes(extra)
        arrays = {name: np.zeros((self.shape[0] * self.shape[1], self.length), dtypes[name]) for name in dtypes}
        for number, row in rows.items():
            for name, values in row.items():
                arrays[name][number, start : start + len(values)] = values
            arrays["tokens"][number, :start] = self.opening
            arrays["segment_ids"][number, :start] = self.length  # An id of its own, so that it sees no context.
            arrays["route"][number, :start] = row["route"][0] if self.opening_route is None else self.opening_route
        arrays["positions"][:, :start] = np.arange(start)
        arrays["positions"][:, start:] += start
        labelled = (arrays["segment_ids"] > 0) & (arrays["route"] >= BASIC)
        arrays["route_weights"][...] = labelled * np.maximum(arrays["weights"], 1)
        placed = {
            name: jax.make_array_from_callback(self.shape, self._sharding, array.reshape(self.shape).__getitem__)
            for name, array in arrays.items()
        }
        return Batch(**placed, shared_prefix=start, longest=self.longest)  # type: ignore[arg-type]

    def abstract(self, extra: Sequence[str] = ()) -> Batch:
        """A batch of shapes, for compiling."""
        dtypes = self._dtypes(extra)
        shapes = {name: jax.ShapeDtypeStruct(self.shape, dtypes[name], sharding=self._sharding) for name in dtypes}
        return Batch(**shapes, shared_prefix=len(self.opening), longest=self.longest)  # type: ignore[arg-type]
