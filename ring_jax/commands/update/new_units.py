"""Teaches a memory more units, by training addresses for them against experts that stay as they are."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np
from etils import epath

from ring_jax.answering.find import best_units
from ring_jax.answering.memory import Memory
from ring_jax.console import say, warn
from ring_jax.corpus.prepare import prepare
from ring_jax.corpus.records import Precut, Unit
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.data.directory import Directory
from ring_jax.data.streams import Streams
from ring_jax.data.word_table import unit_words
from ring_jax.model.address_table import AddressTable, zeros_for
from ring_jax.model.weights import named
from ring_jax.parallel import hosts
from ring_jax.parallel.devices import Placement
from ring_jax.parallel.sharding import batch_shards, round_up
from ring_jax.run.checkpoints import Held
from ring_jax.run.folder import RunFolder
from ring_jax.run.updates import Update
from ring_jax.settings import Settings
from ring_jax.settings.answering import Search
from ring_jax.settings.training import CPT
from ring_jax.training import memorising
from ring_jax.training.activations import cache_tokens
from ring_jax.training.margins import SAFE_MARGIN, least_margins
from ring_jax.training.resuming import StageRunner

_ROW, _MOST_STEP_TOKENS = 256, 2**16
_NAMES_SHOWN = 10


@dataclasses.dataclass(frozen=True)
class AddressTrainer:
    memory: Memory
    settings: Settings
    placement: Placement
    scratch: epath.Path
    """For checkpoints, from which the same call resumes."""

    def learn(self, units: Sequence[Unit]) -> Update:
        """A unit that is not right by a safe margin is tried again, with half as many tokens at each address."""
        assert self.memory.directory is not None
        earlier, length, count, parts = self.memory.directory, self.memory.directory.piece_tokens, len(units), []
        while units and length:
            earlier, index, margins = self._trained(units, earlier, length)
            length //= 2
            right = margins >= SAFE_MARGIN if length else margins > 0
            update = Update.of(earlier, index)
            parts.append(update.keeping(right) if length else update)
            units = [*itertools.compress(units, ~right)]
            say(f"Recited word for word: {count - len(units):,} of {count:,} new units.")
        if names := [*dict.fromkeys(repr(unit.source) for unit in units)]:
            warn(
                f"The rest are recalled with errors, so no answer will come from them. They are in: "
                f"{', '.join(names[:_NAMES_SHOWN])}{', and more' if len(names) > _NAMES_SHOWN else ''}. "
                "The same command with --erase trains the experts on them too."
            )
        return functools.reduce(Update.joined, parts)

    def _trained(
        self, units: Sequence[Unit], earlier: Directory, length: int
    ) -> tuple[Directory, AddressTable, np.ndarray]:
        """Also each unit's least margin."""
        memory, folder, addressing = self.memory, RunFolder(self.scratch / str(length)), self.settings.addressing
        assert memory.directory is not None and memory.address_table is not None
        hosts.on_primary(lambda: prepare(Precut.each(units), folder.data, measure=memory.chat.measure).report)
        data, model = Prepared(folder.data), jax.tree.map(lambda leaf: leaf, memory.model)
        directory = Directory.plan(data, memory.chat, 1, length, earlier.width).following(earlier)
        model.address_table = index = directory.address_table(model.arch, model.execution.mesh)
        index.addresses.set_raw_value(zeros_for(index.addresses.get_value()))
        experts = memory.directory.experts[[*map(self._most_like, units)]]
        directory = dataclasses.replace(directory, experts=experts, in_expert=~directory.in_expert)

        streams = Streams(data, memory.chat, memory.shape, model.experts.count, self.settings.seed, directory)
        unchecked, cpt = dataclasses.replace(addressing, repair_steps=0), self._cpt(directory)
        stage = memorising.stage(streams, cpt, unchecked, self.placement, cache_tokens(self.settings.hardware, model))
        objective = dataclasses.replace(stage.objective, trainable=named("addresses"))
        stage = dataclasses.replace(stage, objective=objective, stored=Held(("addresses",)))
        StageRunner(folder, model, {"cpt": lambda: stage}, lambda: None, self.settings.checkpointing).train()
        margins = least_margins(
            model,
            streams,
            range(len(directory.owners)),
            memorising.layout_of(cpt, directory, self.placement),
            lambda x, _: x,
        )
        return directory, index, np.minimum.reduceat(margins, directory.starts[:-1])

    def _most_like(self, unit: Unit) -> int:
        """A unit goes to the expert of the one that is most like it, which may well be its own earlier wording."""
        assert self.memory.table is not None
        found = best_units(
            [self.memory.table], None, dict.fromkeys(unit_words(unit), 1.0), Search(width=1, threshold=0)
        )
        return found[0][2] if found else 0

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
