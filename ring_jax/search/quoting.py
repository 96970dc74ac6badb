"""Has the reader judge passages, and quote from each."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ring_jax.corpus.records import Unit
from ring_jax.decode.prefill import chunked
from ring_jax.model.reader import Finding, Kind, Reader, Sight, best_span
from ring_jax.platform.sharding import everywhere
from ring_jax.search.library import Library
from ring_jax.search.records import Lead, Verdict
from ring_jax.search.settings import Search
from ring_jax.search.sights import findings, padded_length, stacked

_FEW, _MANY, _HELD = 4, 32, 256


@jax.jit
def _read(reader: Reader, sight: Sight, found: Finding, opening_bonus: Array, coverage: Array) -> tuple[Array, ...]:
    opinion = reader(sight, found, opening_bonus)
    spans = jax.vmap(best_span, (0, 0, None))(opinion.spans, sight.words, coverage)
    return spans, jnp.exp(opinion.kinds), opinion.merit


def verdicts(library: Library, cases: Sequence[tuple[str, Unit, Lead]], search: Search) -> list[Verdict]:
    """For each question, with a passage and the lead that brought it."""
    order, found = sorted(range(len(cases)), key=lambda i: cases[i][1].content), dict[int, Verdict]()
    for some in chunked(order, _HELD):  # Sights are large, so only so many are held. Those of a passage share its pass.
        found.update(zip(some, _verdicts(library, [cases[i] for i in some], search), strict=True))
    return [found[i] for i in range(len(cases))]


def _verdicts(library: Library, cases: Sequence[tuple[str, Unit, Lead]], search: Search) -> list[Verdict]:
    seen = library.sights((unit, question) for question, unit, _ in cases)
    pages, own = zip(*(seen[unit, question] for question, unit, _ in cases), strict=True)
    size, found = _FEW if len(cases) <= _FEW or library.base.execution.steady else _MANY, dict[int, Verdict]()
    lengths = [padded_length(len(sight.real)) for sight in own]
    for length, alike in itertools.groupby(sorted(range(len(cases)), key=lengths.__getitem__), lengths.__getitem__):
        for some in chunked([*alike], size):
            read = opinions(library, [(own[i], cases[i][2]) for i in some], length, search, size)
            for i, span, kinds, merit in zip(some, *read, strict=False):
                needless = kinds[Kind.NEEDLESS] > kinds[Kind.LACKS] + kinds[Kind.UNRELATED]
                found[i] = Verdict(float(merit), pages[i].quotation(*span), float(kinds[Kind.ANSWERS]), bool(needless))
    return [found[i] for i in range(len(cases))]


def opinions(
    library: Library, cases: Sequence[tuple[Sight, Lead]], length: int, search: Search, size: int = _FEW
) -> tuple[np.ndarray, ...]:
    """The spans, kinds and merits of one batch, padded to `size` passages of `length` tokens."""
    own, leads = zip(*cases, *[(None, None)] * (size - len(cases)), strict=True)
    given = stacked(own, length), findings(leads), *np.array([search.opening_bonus, search.coverage], np.float32)
    return jax.device_get(_read(library.reader, *everywhere(given, library.base.execution.mesh)))
