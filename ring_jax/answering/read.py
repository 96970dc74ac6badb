"""Picks among recited passages, and writes the answer from them or declines."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Self

import scipy.special

from ring_jax.answering.grounding import is_grounded
from ring_jax.answering.library import Library
from ring_jax.answering.readers import FEWEST_CASES, Case, Prompted
from ring_jax.answering.records import DECLINED, Answer, Candidate, Passage, Query
from ring_jax.corpus.text import quotes
from ring_jax.corpus.text.overlap import echoes, key_sentence
from ring_jax.data.responses import Context, Marker, Response
from ring_jax.decode.prefill import chunked
from ring_jax.settings.answering import Search

Option = tuple[Candidate, ...]
"""Candidates that are read as one passage."""

_QUERIES_AT_ONCE = 4
FINDER_WEIGHT = 0.5
"""Of the finder's score in the pick, beside the reader's log-odds."""
_HOP_COST = 1.0
"""By how much more passages must raise the log-odds, to be picked in place of fewer."""


@dataclasses.dataclass(frozen=True)
class Reading:
    """Where one query stands."""

    query: Query
    picked: Option = ()
    others: tuple[Candidate, ...] = ()
    """The best first."""
    log_odds: float = -math.inf
    response: Response | None = None
    """Only where the model is sure enough to give one."""
    led_by: Option = ()
    """What was picked before the last hop."""

    @property
    def confidence(self) -> float:
        return float(scipy.special.expit(self.log_odds))

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        return (*self.picked, *self.others)

    @functools.cached_property
    def context(self) -> Context:
        return _context(self.picked)

    @property
    def edges(self) -> list[tuple[Candidate, int]]:
        """The candidates at whose start (-1) or end (1) a long quotation stops."""
        if not (self.response and self.response.span and self.response.marker is Marker.LONG):
            return []
        (start, end), text = self.response.span, self.context.text
        reached = (-1, quotes.may_start_earlier(text, start)), (1, quotes.may_go_on(text, start, end))
        return [(self.picked[0 if step < 0 else -1], step) for step, at_edge in reached if at_edge]

    def known(self, candidate: Candidate) -> Candidate:
        """With its unit, if that has been recited already."""
        return next((one for one in self.others if one == candidate), candidate)

    def widened(self, option: Option) -> Self:
        """If the quotation's block or list goes on in the one candidate that `option` adds."""
        assert self.response and self.response.span
        context = _context(option)
        shift = context.spans[option.index(self.picked[0])][0]
        span = self.response.span[0] + shift, self.response.span[1] + shift
        if (wider := quotes.as_passage(context.text, *span)) == span:
            return self
        response = dataclasses.replace(self.response, text=context.text[slice(*wider)], span=wider)
        others = tuple(one for one in self.others if one not in option)
        return dataclasses.replace(self, picked=option, others=others, response=response)


def _context(option: Option) -> Context:
    return Context(tuple(one.unit for one in option))


def read(
    library: Library,
    queries: Sequence[Query],
    options: Sequence[Sequence[Option]],
    search: Search,
    *,
    write: bool = True,
    earlier: Sequence[Reading] = (),
) -> list[Reading]:
    """The best of each query's options. With `earlier` readings, one of those stays unless an option is surer."""
    readings = [*earlier] or [*map(Reading, queries)]
    steady = library.base.execution.steady  # Then a reading has one shape, and no other query's rows beside it.
    for some in chunked([i for i, own in enumerate(options) if own], 1 if steady else _QUERIES_AT_ONCE):
        pairs = [(i, option) for i in some for option in options[i]]
        cases = [Case(_context(option), queries[i].question, queries[i].history) for i, option in pairs]
        judged, *more = map(library.reader.judge, chunked(cases, FEWEST_CASES) if steady and not write else [cases])
        log_odds, wanted = [x for one in (judged, *more) for x in one.log_odds.tolist()], dict[int, int]()
        for i in some:
            odds = {option: x for (j, option), x in zip(pairs, log_odds, strict=True) if j == i}
            readings[i] = _further(readings[i], odds) if earlier else _picked(queries[i], odds, search)
            if write and readings[i].picked in odds and readings[i].confidence >= search.threshold:
                wanted[i] = pairs.index((i, readings[i].picked))
        if search.quote:
            responses = judged.write([*wanted.values()], search)
        else:
            responses = Prompted(library.base, library.chat).write([cases[row] for row in wanted.values()], search)
        for i, response in zip(wanted, responses, strict=True):
            readings[i] = dataclasses.replace(readings[i], response=response)
    return readings


def _picked(query: Query, odds: dict[Option, float], search: Search) -> Reading:
    scored = (dataclasses.replace(one, merit=FINDER_WEIGHT * one.score + x) for (one,), x in odds.items())
    order = sorted(scored, key=lambda one: (one.verified, one.merit), reverse=True)
    # Of two passages that answer in much the same words, the later corpus's is the one that holds.
    alike = echoes(query.question, order[0].unit, [one.unit for one in order])
    rivals = (
        one
        for one, share in zip(order, alike, strict=True)
        if one.edition > order[0].edition and share >= search.later_wins and odds[one,] >= min(odds[order[0],], 0)
    )
    best = max(rivals, key=lambda one: (one.edition, one.merit), default=order[0])
    return Reading(query, (best,), tuple(one for one in order if one is not best), odds[best,])


def _further(reading: Reading, odds: dict[Option, float]) -> Reading:
    best, *rest = sorted(odds, key=odds.__getitem__, reverse=True)
    # Passages that are read together share a merit, and any other new one comes last.
    least, most = min(one.merit for one in reading.candidates), reading.picked[0].merit
    new = (dataclasses.replace(one, merit=least) for option in (best, *rest) for one in option)
    known, best = dict.fromkeys([*reading.candidates, *new]), tuple(dataclasses.replace(x, merit=most) for x in best)
    if odds[best] - _HOP_COST <= reading.log_odds:
        return dataclasses.replace(reading, others=tuple(known)[len(reading.picked) :])
    others = tuple(one for one in known if one not in best)
    return Reading(reading.query, best, others, odds[best] - _HOP_COST, led_by=reading.picked)


def answer_of(library: Library, reading: Reading, search: Search) -> Answer:
    """Where nothing answers and general replies are allowed, its text is left for the base model to write."""
    question, response = reading.query.question, reading.response
    text, span = said(library, Case(reading.context, question), response, search) if response else ("", None)
    confidence, others = reading.confidence if reading.picked else None, tuple(map(Passage.of, reading.others))
    if not text:
        if not search.decline:
            return Answer(question, confidence=confidence)
        nearest = Passage.of(reading.picked[0]) if reading.picked else None
        declined = Answer(question, DECLINED, searched=bool(nearest), declined=True, nearest=nearest)
        return dataclasses.replace(declined, confidence=confidence, candidates=others)
    # The evidence is the passage that holds most of the quotation.
    places = dict(zip(reading.picked, reading.context.spans, strict=True))
    main = max(places, key=lambda one: min(span[1], places[one][1]) - max(span[0], places[one][0]) if span else 0)
    # A passage that neither holds a part of the quotation nor led to it is not cited.
    cited = [x for x, (a, b) in places.items() if not span or (a < span[1] and span[0] < b) or x in reading.led_by]
    assert response
    return dataclasses.replace(
        Answer.resting_on(question, main, cited),
        answer=text,
        well_formed=response.complete,
        start=max(span[0] - places[main][0], 0) if span else 0,
        confidence=confidence,
        candidates=others,
    )


def said(library: Library, case: Case, response: Response, search: Search) -> tuple[str, quotes.Span | None]:
    """The answer's text, and the place of its quotation. There is none if the passages do not bear it out."""
    context, text, span = case.context, response.text, response.span
    decides = response.marker in (Marker.YES, Marker.NO)
    is_borne_out = bool(text) and (span is not None or is_grounded(text, context.units, library.chat))
    if (decides and span is None) or not (is_borne_out or search.threshold):
        text = key_sentence(case.question, context.as_unit) or context.text
        span = quotes.found(text, context.text)
    elif not is_borne_out:
        return "", None
    if decides and library.says_yes_or_no:
        text = f"{'Yes' if response.marker is Marker.YES else 'No'}. {text}"
    return quotes.fenced(text), span
