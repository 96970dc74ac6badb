"""Orbax checkpoints. They hold what was learned, never the base weights, and restore onto any mesh."""

from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from flax import nnx

from ring_jax.corpus.catalogs import MAIN
from ring_jax.errors import RingError
from ring_jax.model.decoder import Decoder


def _learned_params(model: Decoder) -> dict[str, Any]:
    """The stored layout."""
    experts = model.upper.experts
    assert experts is not None
    of_corpus = {name: getattr(experts, name) for name in ("search_gate", "memory_up", "memory_down")}
    return {
        "basic_router_row": experts.router.basic_row,
        "corpora": {MAIN: of_corpus | {"router_rows": experts.router.knowledge_rows}},
    }


def _is_param(node: object) -> bool:
    return isinstance(node, nnx.Param)


def learned(model: Decoder) -> dict[str, Any]:
    return jax.tree.map(nnx.Param.get_value, _learned_params(model), is_leaf=_is_param)


def restore_learned(checkpoint: epath.Path, model: Decoder) -> None:
    """Replaces the model's learned parameters, in place."""
    params = _learned_params(model)
    like = jax.tree.map(_like, learned(model))
    for param in jax.tree.leaves(params, is_leaf=_is_param):  # Frees them, so that two copies never coexist.
        param.set_raw_value(None)
    jax.tree.map(nnx.Param.set_raw_value, params, restore(checkpoint, "learned", like), is_leaf=_is_param)


def _like(array: jax.Array | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)


def restore(checkpoint: epath.Path, item: str, like: Any) -> Any:
    """One item, with the shardings of `like`. It writes nothing, so it is safe on a run that is being trained."""
    try:
        with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
            return checkpointer.restore(checkpoint / item, args=ocp.args.StandardRestore(jax.tree.map(_like, like)))
    except Exception as error:  # Orbax reports a failed read as a bare Exception.
        cause = str(error).splitlines()[0][:200]
        raise RingError(f"The checkpoint {checkpoint} cannot be read ({cause}). Restore it from a copy.") from error


class CheckpointWriter:
    """Saves in the background, and keeps the newest checkpoint alone. A failed save raises at the next call."""

    def __init__(self, folder: epath.Path) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder, options=options)

    def save(self, model: Decoder, progress: Mapping[str, Any], **arrays: Any) -> None:
        items = {name: ocp.args.StandardSave(tree) for name, tree in {"learned": learned(model), **arrays}.items()}
        args = ocp.args.Composite(progress=ocp.args.JsonSave(progress), **items)
        self._manager.save(progress["step"], args=args, force=True)

    def close(self) -> None:
        self._manager.wait_until_finished()
        self._manager.close()
