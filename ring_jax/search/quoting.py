"""Has the reader judge passages, and quote from each."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ring_jax.corpus.records import Unit
from ring_jax.decode.prefill import chunked
from ring_jax.model.reader import Kind, Reader, Sight, best_span
from ring_jax.search.library import Library
from ring_jax.search.records import Lead, Verdict
from ring_jax.search.settings import Search
from ring_jax.search.sights import padded_length, sights, stacked, with_share
from ring_jax.sharding import everywhere

_FEW, _MANY, _HELD = 4, 32, 256


@jax.jit
def _read(reader: Reader, sight: Sight, scores: Array, opens: Array, coverage: Array) -> tuple[Array, Array, Array]:
    opinion = reader(sight, scores, opens)
    spans = jax.vmap(best_span, (0, 0, None))(opinion.spans, sight.words, coverage)
    return spans, jnp.exp(opinion.kinds), opinion.merit


def verdicts(library: Library, cases: Sequence[tuple[str, Unit, Lead]], search: Search) -> list[Verdict]:
    """A merit is the finder's score, the gain in the question's likelihood, the opening's bonus, and what RL adds."""
    order, found = sorted(range(len(cases)), key=lambda i: cases[i][1].content), dict[int, Verdict]()
    for some in chunked(order, _HELD):  # Sights are large, so only so many are held. Those of a passage share its pass.
        found.update(zip(some, _verdicts(library, [cases[i] for i in some], search), strict=True))
    return [found[i] for i in range(len(cases))]


def _verdicts(library: Library, cases: Sequence[tuple[str, Unit, Lead]], search: Search) -> list[Verdict]:
    seen = sights(library.base, library.chat, ((unit, question) for question, unit, _ in cases))
    pages, own = zip(*(seen[unit, question] for question, unit, _ in cases), strict=True)
    size, found = _FEW if len(cases) <= _FEW else _MANY, dict[int, Verdict]()
    lengths = [padded_length(len(sight.real)) for sight in own]
    for length, alike in itertools.groupby(sorted(range(len(cases)), key=lengths.__getitem__), lengths.__getitem__):
        for some in chunked([*alike], size):
            leads, spare = [cases[i][2] for i in some], size - len(some)
            batch = stacked([with_share(own[i], cases[i][2].share) for i in some] + [None] * spare, length)
            scores = np.array([lead.score for lead in leads] + [0] * spare, np.float32)
            opens = np.array([lead.opens for lead in leads] + [False] * spare)
            given = everywhere(
                (batch, scores, opens, np.array(search.coverage, np.float32)), library.base.execution.mesh
            )
            for i, lead, span, kinds, learned in zip(
                some, leads, *jax.device_get(_read(library.reader, *given)), strict=False
            ):
                merit = lead.score + 10 * own[i].fit[0] + search.opening_bonus * lead.opens + learned
                needless = kinds[Kind.NEEDLESS] > kinds[Kind.LACKS] + kinds[Kind.UNRELATED]
                found[i] = Verdict(float(merit), pages[i].quotation(*span), float(kinds[Kind.ANSWERS]), bool(needless))
    return [found[i] for i in range(len(cases))]
