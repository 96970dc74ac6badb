"""Has the Knowledge Experts recite candidates, and verifies each recital by its fingerprint."""

import dataclasses
from collections.abc import Sequence

from ring_jax.answering.library import Library
from ring_jax.answering.records import Candidate, Glimpse
from ring_jax.corpus.records import Unit
from ring_jax.settings.answering import Search


def recited(
    library: Library, found: Sequence[Sequence[Candidate]], search: Search, glimpse: Glimpse | None = None
) -> list[list[Candidate]]:
    """Each list with its units. One that several lists have is recited once, and one that is garbled is left out."""
    new = [*dict.fromkeys(one for own in found for one in own if not one.unit.content)]
    units = dict(zip(new, library.finder.recite(new, glimpse) if new else (), strict=True))
    checked = ([verified(library, one, units[one]) if one in units else one for one in own] for own in found)
    return [distinct([one for one in own if one.verified or search.unverified]) for own in checked]


def verified(library: Library, candidate: Candidate, unit: Unit) -> Candidate:
    source, edition = library.catalog.find(unit)
    location = library.catalog.location(unit)
    return dataclasses.replace(candidate, unit=unit, source=source, edition=edition, location=location)


def distinct(candidates: Sequence[Candidate]) -> list[Candidate]:
    first: dict[Unit, Candidate] = {}
    for one in candidates:
        first.setdefault(one.unit, one)
    return [*first.values()]
