"""Searches addressed memories: the finder names units, their addresses recite them, and the base model weighs them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array

from ring_jax.corpus.records import Unit
from ring_jax.data.directory import Directory, unit_from
from ring_jax.data.finding import MOST_WORDS, WORDS, question_codes, question_words
from ring_jax.decode.prefill import chunked
from ring_jax.decode.recital import Cues, recite, steady_rows
from ring_jax.model.index import LEAST_SHARE, Index, unit_scores
from ring_jax.platform.hosts import to_numpy
from ring_jax.search.library import Library
from ring_jax.search.records import Glimpse, Lead, Recollection
from ring_jax.search.settings import Search
from ring_jax.search.sights import asked_tokens, sights

WIDTH = 4
_WORDS_AT_ONCE = 1024
_LEAST_TAKEN = 32  # So that most widths share one program.
_LEAST_SCORE = 0.05

# With no reader, a request is about the documents if a unit holds a large share of its words' weight, or if a passage
# makes each of its tokens likelier by some nats. Each pair is the value that gives even odds, and the change that
# multiplies them by e.
_BY_SHARE, _BY_GAIN = (0.36, 0.03), (0.6, 0.1)


@functools.partial(jax.jit, static_argnames="count")
def _best(finders: list[Array], codes: Array, count: int) -> tuple[Array, Array, Array]:
    scores, whole = unit_scores(finders, codes)
    return *jax.lax.top_k(scores, min(count, scores.shape[1])), whole


def least_score(best: float, whole: float, search: Search) -> float:
    """What a unit must score to be a candidate. `whole` is the weight of all the question's words."""
    if search.threshold and best < LEAST_SHARE * whole:
        return math.inf
    return max(best - search.margin, _LEAST_SCORE if search.drop_unrelated else -math.inf)


def _confidence(value: float, even: float, scale: float) -> float:
    return 0.5 + 0.5 * math.tanh((value - even) / scale / 2)


class ByAddress:
    """All the memories share one pass of the finders, and one recital."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._parts: list[tuple[Index, Directory, int]] = []
        for memory, before in zip(library.memories, library.experts_before, strict=True):
            assert memory.index is not None and memory.directory is not None
            self._parts.append((memory.index, memory.directory, before))

    def find(self, questions: Sequence[str], search: Search) -> list[list[Lead]]:
        finders, leads = [index.finder[...] for index, _, _ in self._parts], []
        firsts = np.cumsum([0, *map(len, finders)])
        steady, width = self._library.base.execution.steady, search.width or WIDTH
        longest = max(len(question_words(one)) for one in questions)
        for some in chunked(questions, 1 if steady else _WORDS_AT_ONCE // (WORDS if longest <= WORDS else MOST_WORDS)):
            words = WORDS if all(len(question_words(one)) <= WORDS for one in some) else MOST_WORDS
            codes = question_codes(some, 1 << (len(some) - 1).bit_length(), words)
            *best, wholes = map(to_numpy, _best(finders, codes, max(width, _LEAST_TAKEN)))
            found = *(array[: len(some), :width] for array in best), wholes[: len(some)]
            for scores, rows, whole in zip(*found, strict=True):
                least = least_score(scores[0], whole, search)
                kept = ((row, float(score)) for row, score in zip(rows, scores, strict=True) if score >= least)
                leads.append([*filter(None, (self._lead(firsts, row, score, float(whole)) for row, score in kept))])
        return leads

    def _lead(self, firsts: np.ndarray, row: int, score: float, whole: float) -> Lead | None:
        """None for a row that only pads its finder."""
        part = int(np.searchsorted(firsts, row, "right")) - 1
        (_, directory, before), unit = self._parts[part], int(row - firsts[part])
        if unit >= len(directory.experts):
            return None
        return Lead(
            before + int(directory.experts[unit]), unit, score, score / max(whole, 1e-9), bool(directory.opens[unit])
        )

    def recite(self, leads: Sequence[Lead], glimpse: Glimpse | None = None) -> list[tuple[Unit, bool] | None]:
        library, wanted = self._library, []
        for lead in sorted(leads, key=lambda lead: lead.expert):
            part = library.memories.index(library.memory_of(lead.expert)[0])
            assert isinstance(lead.cue, int)
            wanted += [(part, piece, lead) for piece in self._parts[part][1].pieces_of(lead.cue)]
        tokens: dict[Lead, list[int]] = {lead: [] for lead in leads}

        def show(owners: list[Lead], written: list[list[int]]) -> None:
            if glimpse and leads[0] in owners and not tokens[leads[0]]:
                glimpse(library.chat.decode(written[owners.index(leads[0])]).replace("\n", ": ", 1))

        # Memories that were trained with other prompts or pieces cannot share a batch.
        for (_, length), alike in itertools.groupby(wanted, lambda one: self._form(one[0])):
            for some in chunked([*alike], max(steady_rows(library.base), default=2 * library.batch)):
                by_part, owners = itertools.groupby(some, lambda one: one[0]), [lead for _, _, lead in some]
                cues = Cues.joined([self._cues(part, [piece for _, piece, _ in own]) for part, own in by_part])
                watch = functools.partial(show, owners) if glimpse else None
                for lead, written in zip(owners, recite(library.model, cues, length, watch), strict=True):
                    tokens[lead] += written
        return [(unit_from(library.chat, tokens[lead]), True) for lead in leads]

    def compile_recitals(self) -> None:
        """Of every size that a steady model can be asked for."""
        for part in range(len(self._parts)):
            for rows in steady_rows(self._library.base):
                cues = dataclasses.replace(self._cues(part, [0] * rows), lengths=np.full(rows, 2, np.int32))
                recite(self._library.model, cues, self._form(part)[1])

    def _form(self, part: int) -> tuple[int, int]:
        return len(self._parts[part][1].prompt), self._parts[part][1].piece_tokens

    def _cues(self, part: int, pieces: Sequence[int]) -> Cues:
        index, directory, before = self._parts[part]
        return Cues.of(index, directory, pieces, self._library.base.arch.vocab, before)

    def weigh(
        self, questions: Sequence[str], recalled: Sequence[Sequence[Recollection]], search: Search
    ) -> list[list[float] | None]:
        """With no reader, a merit is the finder's score, plus how much likelier the passage makes the question."""
        chat = self._library.chat

        def is_sure(found: Sequence[Recollection]) -> bool:
            share = max((one.lead.share for one in found if one.lead), default=0)
            return _confidence(share, *_BY_SHARE) >= search.threshold

        pairs = (
            (one.unit, question)
            for question, found in zip(questions, recalled, strict=True)
            if len(found) > is_sure(found)  # A lone candidate that is sure to be used needs no weighing.
            for one in found
        )
        gained = {pair: float(sight.gain) for pair, (_, sight) in sights(self._library.base, chat, pairs).items()}

        def merits(question: str, found: Sequence[Recollection]) -> list[float] | None:
            gains = [gained.get((one.unit, question), 0) for one in found]
            for_a_token = max(gains, default=0) / max(len(asked_tokens(chat, question)), 1)
            if not is_sure(found) and _confidence(for_a_token, *_BY_GAIN) < search.threshold:
                return None
            bonuses = (search.opening_bonus * bool(one.lead and one.lead.opens) for one in found)
            return [one.log_prob + gain + bonus for one, gain, bonus in zip(found, gains, bonuses, strict=True)]

        return [*map(merits, questions, recalled)]
