"""The end of an addressed CPT: checks every piece, and trains further on those that are not right by a margin.

By then the experts have stopped changing, and a step moves only the addresses of the pieces in it. So mending one
piece cannot break another, and a piece that has passed need not be checked again.
"""

import math
from typing import Any

import grain
import numpy as np

from ring_jax.console import say, warn
from ring_jax.data.batch import Batch, Layout
from ring_jax.data.packing import pack
from ring_jax.data.streams import Streams
from ring_jax.errors import require
from ring_jax.model.decoder import Decoder
from ring_jax.training.activations import CachedBelowExperts
from ring_jax.training.margins import SAFE_MARGIN, Completion, least_margins
from ring_jax.training.step import BatchSource

_UPDATES_BETWEEN_CHECKS = 2
_LEAST_CHECKED = 1024
_NAMES_SHOWN, _NAMES_KEPT = 10, 1000


class Repairing:
    """Passes on `steps` batches of `source`, and then gives up to `repair_steps` of its own."""

    def __init__(
        self,
        source: BatchSource,
        streams: Streams,
        layout: Layout,
        steps: int,
        repair_steps: int,
        cache: CachedBelowExperts | None = None,
    ) -> None:
        assert streams.directory is not None
        self._source, self._streams, self._directory, self._layout = source, streams, streams.directory, layout
        self._steps = steps
        self._completed: Completion = cache.completed if cache else lambda batch, model: batch
        # The pieces are checked a part at a time, so that checkpoints can fall in between.
        self._part = max(_LEAST_CHECKED, math.ceil(3 * _UPDATES_BETWEEN_CHECKS * len(streams.pieces) / repair_steps))
        self._drawn, self._checked = 0, 0
        self._waiting: list[int] = []
        self._trained: list[int] = []

    def get_state(self) -> dict[str, Any]:
        own = {"drawn": self._drawn, "checked": self._checked, "waiting": self._waiting, "trained": self._trained}
        return own | {"source": self._source.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        self._drawn, self._checked = state["drawn"], state["checked"]
        self._waiting, self._trained = state["waiting"], state["trained"]
        self._source.set_state(state["source"])

    def draw(self, model: Decoder) -> tuple[list[Batch], dict[str, Any]]:
        if self._drawn < self._steps:
            self._drawn += 1
            return self._source.draw(model)
        self._check(model, self._part)
        logs = {"wrong_pieces": len(self._waiting)}
        if not self._waiting and self._checked == len(self._streams.pieces):
            return [], logs
        return [self._completed(self._next_batch(), model)] * _UPDATES_BETWEEN_CHECKS, logs

    def report(self, model: Decoder, least_share: float) -> dict[str, Any]:
        """Checks whatever is still unchecked, and names the documents that have a unit left wrong."""
        pieces, data = len(self._streams.pieces), self._streams.data
        self._check(model, pieces)
        waiting = np.array(self._waiting, int)
        margins = least_margins(model, self._streams, self._waiting, self._layout, self._completed)
        garbled = waiting[~(margins > 0)]
        require(
            len(garbled) <= (1 - least_share) * pieces,
            f"CPT memorised next to nothing: {len(garbled):,} of {pieces:,} pieces are recited wrongly. Train a "
            "new run with more CPT.epochs, or with a lower CPT.learning_rate if the loss rose.",
        )
        wrong, units = np.unique(self._directory.owners[garbled]).tolist(), len(data.units)
        names = [*dict.fromkeys(data.units[unit].source for unit in wrong[:_NAMES_KEPT])]
        say(f"Recited word for word: {units - len(wrong):,} of {units:,} units ({1 - len(wrong) / units:.1%}).")
        if wrong:
            warn(
                f"The rest are recalled with errors, so no answer will come from them. They are in: "
                f"{', '.join(map(repr, names[:_NAMES_SHOWN]))}{', and more' if len(names) > _NAMES_SHOWN else ''}. "
                "`ring info --json` lists them. More CPT.epochs or Addressing.repair_steps would mend them."
            )
        if narrow := len(np.unique(self._directory.owners[waiting])) - len(wrong):
            warn(
                f"{narrow:,} units are right by so little that other hardware may round them wrong, and then not use "
                "them. More Addressing.repair_steps would mend them."
            )
        return {"units": units, "recited": units - len(wrong), "documents_with_errors": names}

    def _check(self, model: Decoder, more: int) -> None:
        total = len(self._streams.pieces)
        fresh = range(self._checked, min(self._checked + more, total))
        pieces = np.array([*self._trained, *fresh], int)
        margins = least_margins(model, self._streams, pieces.tolist(), self._layout, self._completed)
        self._waiting = self._waiting + pieces[~(margins >= SAFE_MARGIN)].tolist()
        self._checked, self._trained = fresh.stop, []
        if fresh:
            say(f"Checked {self._checked:,} of {total:,} pieces. {len(self._waiting):,} to mend.")

    def _next_batch(self) -> Batch:
        """Each row takes the pieces of one expert that have waited longest."""
        directory, layout, rows = self._directory, self._layout, {}
        waiting = np.array(self._waiting, int)
        for row in range(layout.rows):
            experts = directory.experts[directory.owners[waiting]]
            places = np.flatnonzero(experts == experts[:1])[: layout.room // directory.piece_tokens]
            if taken := waiting[places].tolist():
                examples = grain.MapDataset.source([self._streams.pieces[piece] for piece in taken])
                rows[row] = next(iter(pack(examples, layout)))
                self._trained, waiting = self._trained + taken, np.delete(waiting, places)
        self._waiting = waiting.tolist()
        return layout.assemble(rows)
