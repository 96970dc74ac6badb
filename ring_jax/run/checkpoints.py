"""Orbax checkpoints. They hold what was learned, never the base weights, and restore onto any mesh."""

import contextlib
import dataclasses
import re
import textwrap
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from ring_jax.console import warn
from ring_jax.corpus.store.catalogs import MAIN
from ring_jax.errors import Damaged, RingError, require
from ring_jax.files.storage import move_folder
from ring_jax.model.decoder import Decoder
from ring_jax.model.grids import Grid, grids_of, origin_of
from ring_jax.model.merging import experts_of
from ring_jax.model.weights import COPIES
from ring_jax.parallel.sharding import everywhere
from ring_jax.run.folder import RunFolder, record
from ring_jax.run.manifest import STAGES

_OUT_OF_REACH = re.compile("Permission denied|PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED")
_ADVICE = "Restore the run from a copy, or repeat its `ring train` command, which trains a lost SFT or RL again."


Spare = dict[str, Any]
"""What a checkpoint holds that the model has no place for, by name."""
Stored = Callable[[Decoder], dict[str, Any]]
"""Gives the parameters that a checkpoint holds, in their stored layout."""


@dataclasses.dataclass(frozen=True)
class Held:
    """Which of RING's parameters a checkpoint holds. A stage that changes few of them stores only those."""

    names: tuple[str, ...] | None = None
    """None means the experts, the routers and the addresses. The rest is the primer's until a stage stores it."""
    over: str | None = None
    """The stage whose last checkpoint has the others. With none, they are as they started."""

    def __call__(self, model: Decoder) -> dict[str, Any]:
        experts = experts_of(model)
        own = {name: param for name in COPIES if (param := getattr(experts, name)) is not None}
        own |= {} if experts.router is None else {"router_rows": experts.router.knowledge_rows}
        own |= {} if model.address_table is None else {"addresses": model.address_table.addresses}
        own |= {} if model.adapter is None else {"adapter": model.adapter.by_name()}
        own |= {} if model.key_shifts is None else {"key_shifts": model.key_shifts}
        if model.encoder is not None:
            own |= {"gates": model.encoder.gates.by_name(), "readout": dict(model.encoder.readout.items())}
        names = own.keys() & {*COPIES, "router_rows", "addresses"} if self.names is None else self.names
        own = {name: param for name, param in own.items() if name in names}
        shared = {} if experts.router is None else {"basic_router_row": experts.router.basic_row}
        return shared | ({"corpora": {MAIN: own}} if own else {})

    @classmethod
    def by(cls, checkpoint: epath.Path) -> Self:
        held = record(checkpoint).get("held", {})
        if held.get("over") not in (None, *STAGES[: STAGES.index(checkpoint.parent.name)]):
            raise Damaged(checkpoint, "it builds on no earlier stage")
        return cls(None if held.get("names") is None else tuple(held["names"]), held.get("over"))


EVERYTHING = Held()


def _is_param(node: object) -> bool:
    return isinstance(node, nnx.Param)


def learned(model: Decoder, stored: Stored = EVERYTHING) -> dict[str, Any]:
    return jax.tree.map(nnx.Param.get_value, stored(model), is_leaf=_is_param)


def restore_learned(checkpoint: epath.Path, model: Decoder, stored: Stored | None = None) -> Spare:
    """Replaces the model's learned parameters, in place."""
    stored, spare = stored or Held.by(checkpoint), {}
    if isinstance(stored, Held) and stored.over:
        earlier = RunFolder(checkpoint.parents[2]).written(stored.over)
        if not earlier:
            raise Damaged(checkpoint, f"it builds on {stored.over}'s checkpoint, which is gone")
        spare = restore_learned(earlier[0], model)
    params, like = stored(model), jax.tree.map(_like, learned(model, stored))
    jax.tree.map(nnx.Param.set_raw_value, params, like, is_leaf=_is_param)  # So that two copies never coexist.
    tree, others = (
        _restored(checkpoint, like, model) if isinstance(stored, Held) else (restore(checkpoint, "learned", like), {})
    )
    jax.tree.map(nnx.Param.set_raw_value, params, tree, is_leaf=_is_param)
    return spare | others


def _restored(checkpoint: epath.Path, like: dict[str, Any], model: Decoder) -> tuple[dict[str, Any], Spare]:
    """What was stored as steps on a grid comes back as float32."""
    held, wanted = shapes(checkpoint, "learned", NamedSharding(model.execution.mesh, PartitionSpec())), _own(like)
    steps = record(checkpoint).get("grids", {})
    typed = wanted | {name: wanted[name].update(dtype=jnp.int8) for name in steps if name in wanted}
    tree = restore(checkpoint, "learned", _with(held | like, _own(held) | typed))
    own = _own(tree)
    for name in steps.keys() & wanted.keys():
        own[name] = jax.device_put(Grid(origin_of(name, model), steps[name]).at(own[name]), wanted[name].sharding)
    others = {name: own.pop(name) for name in own.keys() - wanted.keys()}
    return {name: tree[name] for name in like}, others


def _own(tree: dict[str, Any]) -> dict[str, Any]:
    return tree.get("corpora", {}).get(MAIN, {})


def _with(tree: dict[str, Any], more: Spare) -> dict[str, Any]:
    return tree | {"corpora": {MAIN: _own(tree) | more}} if more else tree


def _compacted(tree: dict[str, Any], model: Decoder) -> tuple[dict[str, Any], dict[str, float]]:
    """With steps in place of each parameter that lies on its grid; and the sizes of those steps."""
    own = _own(tree)
    grids = {name: grid for name, grid in grids_of(model).items() if name in own} if "addresses" in own else {}
    grids = {name: grid for name, grid in grids.items() if jnp.array_equal(grid.nearest(own[name]), own[name])}
    counted = {name: grid.counted(own[name]) for name, grid in grids.items()}
    return _with(tree, counted), {name: grid.step for name, grid in grids.items()}


def shapes(checkpoint: epath.Path, item: str, sharding: jax.sharding.Sharding) -> Any:
    with _reading(checkpoint):
        stored = ocp.StandardCheckpointHandler().metadata(checkpoint / item).tree
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), stored)


def _like(array: jax.Array | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)


@jax.jit
def _sum(tree: Any) -> jax.Array:
    """Of the arrays' bits, which is the same on any mesh. TensorStore keeps no checksum of their values."""
    words = (x.astype(jnp.int32) if x.dtype == jnp.int8 else x for x in jax.tree.leaves(tree))
    return jnp.stack([jax.lax.bitcast_convert_type(x, jnp.uint32).sum() for x in words]).sum()


@contextlib.contextmanager
def _reading(checkpoint: epath.Path) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError:  # The devices are at fault.
        raise
    except Exception as error:  # Orbax reports a failed read as a bare Exception.
        cause = textwrap.shorten(str(error.__cause__ or error), 160)
        require(
            not _OUT_OF_REACH.search(f"{error} {error.__cause__}"),
            f"Cannot reach the checkpoint {checkpoint} ({cause}). Check your access to it, and try again.",
        )
        damaged = Damaged(checkpoint, cause)
        # The other hosts may have read their parts, and cannot be told.
        require(jax.process_count() == 1, f"{damaged} Move it out of the run, to go on from the one before it.")
        raise damaged from error


def restore(checkpoint: epath.Path, item: str, like: Any) -> Any:
    """One item, with the shardings of `like`. It writes nothing, so it is safe on a run that is being trained."""
    expected = record(checkpoint).get("sums", {}).get(item)
    with _reading(checkpoint), ocp.Checkpointer(ocp.StandardCheckpointHandler()) as reader:
        tree = reader.restore(checkpoint / item, args=ocp.args.StandardRestore(jax.tree.map(_like, like)))
    if expected is not None and int(_sum(tree)) != expected:
        raise Damaged(checkpoint, f"its {item} arrays have changed")
    return tree


def restore_stage(folder: RunFolder, stage: str | None, model: Decoder) -> tuple[str, dict[str, Any], Spare]:
    """Restores this stage, or else the latest, and returns its name and its record too.

    A stage that is still training has a spare checkpoint, which stands in for a damaged one. No other stage does.
    """
    stage = stage or folder.saved_stages()[-1]
    faults: list[str] = []
    try:
        for name in STAGES[: STAGES.index(stage) + 1]:
            if name in folder.named:
                folder.checked(name)
    except Damaged as error:
        faults.append(str(error))
    for checkpoint in [] if faults else folder.written(stage):
        try:
            spare = restore_learned(checkpoint, model)
        except Damaged as error:
            faults.append(str(error))
            continue
        for fault in faults:
            warn(f"{fault} Using the one before it, {stage.upper()}'s at step {checkpoint.name}.")
        return stage, record(checkpoint), spare
    raise RingError(" ".join([*faults, _ADVICE]))


def verify(folder: RunFolder, stage: str) -> None:
    """Reads all of a finished stage's checkpoint, with no model."""
    try:
        checkpoint = folder.checked(stage) if stage in folder.named else folder.last_checkpoint(stage)
        restore(
            checkpoint,
            "learned",
            shapes(checkpoint, "learned", jax.sharding.SingleDeviceSharding(jax.local_devices()[0])),
        )
    except Damaged as error:
        raise RingError(f"{error} {_ADVICE}") from None


def set_aside(folder: RunFolder, damaged: Damaged) -> None:
    """Moves a damaged checkpoint out of training's way. It is kept, in case the fault was in reading it."""
    checkpoint = damaged.checkpoint
    own = [path for stage in STAGES for path in reversed(folder.on_disk(stage))]
    require(
        own and own[0] != checkpoint and STAGES.index(own[0].parent.name) <= STAGES.index(checkpoint.parent.name),
        f"{damaged} There is no earlier one. Restore it from a copy, or train a new run.",
    )
    require(checkpoint.parents[2] == folder.root, f"{damaged} Restore it from a copy.")
    folder.unname(checkpoint.parent.name)
    if not checkpoint.exists():
        return warn(f"{damaged} Going on from the one before it.")
    target = folder.root / "damaged" / f"{checkpoint.parent.name}-{checkpoint.name}-{uuid.uuid4().hex[:8]}"
    warn(f"{damaged} It is now at {target}. Going on from the one before it.")
    move_folder(checkpoint, target)


def settle(folder: RunFolder, stages: Sequence[str]) -> None:
    """Names every finished stage's checkpoint in the manifest, and leaves these stages no other."""
    folder.name_checkpoints()
    for stage in stages:
        for spare in {*folder.on_disk(stage)} - {*folder.written(stage)[:1]}:
            spare.rmtree()


class CheckpointWriter:
    """Saves in the background, and keeps one spare behind the newest. A failed save raises at the next call."""

    def __init__(self, folder: epath.Path, stored: Stored = EVERYTHING) -> None:
        self._stored = stored
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder, options=options)

    def save(self, model: Decoder, progress: Mapping[str, Any], spare: Spare | None = None, **arrays: Any) -> None:
        tree, steps = _compacted(_with(learned(model, self._stored), spare or {}), model)
        # Orbax cannot save an empty tree, as a stage with no steps has.
        trees = {"learned": tree or {"nothing": everywhere(np.zeros(1, np.float32), model.execution.mesh)}, **arrays}
        progress = {**progress, "grids": steps, "sums": {name: int(_sum(tree)) for name, tree in trees.items()}}
        if isinstance(self._stored, Held):
            names = self._stored.names and [*_own(tree)]
            progress["held"] = {"names": names, "over": self._stored.over}
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        args = ocp.args.Composite(progress=ocp.args.JsonSave(progress), **items)
        self._manager.save(progress["step"], args=args, force=True)

    def close(self) -> None:
        self._manager.wait_until_finished()
        self._manager.close()
