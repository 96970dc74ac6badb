"""Teaches a memory more units, by training addresses for them against experts that stay as they are."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from ring_jax.config.settings import Settings
from ring_jax.console import doing, say, warn
from ring_jax.corpus.prepare import prepare
from ring_jax.corpus.records import Uncut, Unit
from ring_jax.corpus.store.catalog import unit_fingerprint
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.data.directory import Directory
from ring_jax.data.streams import Streams
from ring_jax.jobs.resuming import Remainder
from ring_jax.model.index import Index
from ring_jax.model.weights import named
from ring_jax.placement.devices import Placement
from ring_jax.platform import hosts
from ring_jax.platform.sharding import batch_shards, round_up
from ring_jax.run.checkpoints import Held
from ring_jax.run.folder import RunFolder
from ring_jax.run.updates import Update
from ring_jax.search.by_address import ByAddress
from ring_jax.search.library import Library
from ring_jax.search.memory import Memory
from ring_jax.search.records import Lead
from ring_jax.training.finder import start_index
from ring_jax.training.settings import CPT
from ring_jax.training.stages import Stages

_ROW, _MOST_STEP_TOKENS = 256, 2**16
_NAMES_SHOWN = 10


@dataclasses.dataclass(frozen=True)
class Tutor:
    memory: Memory
    settings: Settings
    placement: Placement
    scratch: epath.Path
    """For checkpoints, from which the same call resumes."""

    def learn(self, units: Sequence[Unit]) -> Update:
        """A unit that does not come out word for word is tried again, with half as many tokens at each address."""
        assert self.memory.directory is not None
        earlier, length, count, parts = self.memory.directory, self.memory.directory.piece_tokens, len(units), []
        while units and length:
            earlier, index = self._trained(units, earlier, length)
            right, length = self._is_recited(earlier, index), length // 2
            finder, addresses = hosts.to_numpy(index.finder[...]), hosts.to_numpy(index.addresses[...])
            update = Update(earlier, finder[: len(units)], addresses[: len(earlier.owners)])
            parts.append(update.keeping(right) if length else update)
            units = [*itertools.compress(units, ~right)]
            say(f"Recited word for word: {count - len(units):,} of {count:,} new units.")
        if names := [*dict.fromkeys(repr(unit.source) for unit in units)]:
            warn(
                f"The rest will be recalled with errors, and shown as not verified. They are in: "
                f"{', '.join(names[:_NAMES_SHOWN])}{', and more' * (len(names) > _NAMES_SHOWN)}. The same command with "
                "--erase trains the experts on them too."
            )
        return functools.reduce(Update.joined, parts)

    def _trained(self, units: Sequence[Unit], earlier: Directory, length: int) -> tuple[Directory, Index]:
        memory, folder, addressing = self.memory, RunFolder(self.scratch / str(length)), self.settings.addressing
        assert memory.directory is not None and memory.index is not None
        documents = (Uncut(str(number), unit.title, unit.content) for number, unit in enumerate(units))
        hosts.on_primary(lambda: prepare(documents, folder.data, measure=memory.chat.measure).report)
        data, model = Prepared(folder.data), jax.tree.map(lambda leaf: leaf, memory.model)
        directory = Directory.plan(data, memory.chat, 1, length, single_pass=False).following(earlier)
        model.index = index = directory.index(model.arch, model.execution.mesh)
        start_index(index, units, compact=addressing.compact)
        # Each goes to the expert of the unit that is most like it, which may well be its own earlier wording.
        nearest = _nearest(index.finder[...], memory.index.finder[...], len(memory.directory.experts))
        experts = memory.directory.experts[hosts.to_numpy(nearest)[: len(units)]]
        directory = dataclasses.replace(directory, experts=experts)

        streams = Streams(data, memory.chat, memory.shape, model.experts.count, self.settings.seed, directory)
        sizes = self.placement.device_tokens, self.placement.decode_batch, self.settings.hardware.cache_tokens(model)
        unchecked = dataclasses.replace(addressing, repair_steps=0)
        stage = Stages(streams, model.execution.mesh, *sizes, addressing=unchecked).cpt(self._cpt(directory))
        objective = dataclasses.replace(stage.objective, trainable=named("addresses"))
        stage = dataclasses.replace(stage, objective=objective, stored=Held(("addresses",)))
        Remainder(folder, model, {"cpt": lambda: stage}, lambda: None, self.settings.checkpointing).train()
        return directory, index

    def _cpt(self, directory: Directory) -> CPT:
        """Addresses do not affect each other, so a step takes all that it can hold. Each expert has as many rows."""
        loads, length = np.bincount(directory.experts[directory.owners]), max(_ROW, directory.piece_tokens + 1)
        rows, experts = math.ceil(loads.max() / ((length - 1) // directory.piece_tokens)), int(np.count_nonzero(loads))
        at_once = min(rows, max(_MOST_STEP_TOKENS // length // experts, 1))
        return CPT(
            steps=math.ceil(self.settings.addressing.update_epochs * rows / at_once),
            rows=round_up(at_once * experts, batch_shards(self.placement.execution.mesh)),
            length=length,
            learning_rate=0.0,
        )

    def _is_recited(self, directory: Directory, index: Index) -> np.ndarray:
        doing("reciting the new units, to check them")
        way = ByAddress(Library([dataclasses.replace(self.memory, directory=directory, index=index)]))
        recited = way.recite([Lead(int(expert), unit, 0.0) for unit, expert in enumerate(directory.experts)])
        return np.array([unit_fingerprint(one[0]) if one else b"" for one in recited], "S16") == directory.fingerprints


@jax.jit
def _nearest(rows: jax.Array, finder: jax.Array, units: int) -> jax.Array:
    return jnp.where(jnp.arange(len(finder)) < units, rows @ finder.T, -jnp.inf).argmax(1)
