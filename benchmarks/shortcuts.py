"""Ways to spare a benchmark work whose result is known. None is for timing."""

import dataclasses
from collections.abc import Iterable
from unittest import mock

from ring_jax.corpus.store.prepared import Prepared
from ring_jax.data.chat import Chat
from ring_jax.model.decoder import Decoder
from ring_jax.model.reader import Sight
from ring_jax.ring import Ring
from ring_jax.search import library
from ring_jax.search.by_address import ByAddress
from ring_jax.search.sights import Page, Pair, sights


def look_units_up(ring: Ring) -> None:
    """In place of reciting them. The answers are those of a run that recites every unit word for word."""
    units = [dataclasses.replace(unit, source="") for unit in Prepared(ring.folder.prepared).units]
    mock.patch.object(ByAddress, "recite", lambda _, leads, *__: [(units[one.cue], True) for one in leads]).start()


def share_sights() -> None:
    """Between runs of one base model, whose pass over a passage and a question no training changes."""
    seen: dict[Pair, tuple[Page, Sight]] = {}

    def remembered(model: Decoder, chat: Chat, pairs: Iterable[Pair]) -> dict[Pair, tuple[Page, Sight]]:
        seen.update(sights(model, chat, (pair for pair in pairs if pair not in seen)))
        return seen

    mock.patch.object(library, "sights", remembered).start()
