"""Judges whether passages answer questions, and writes the answers: by the adapter, or by prompting the base."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import scipy.special

from ring_jax.answering.generation import Request, respond, without_prompt
from ring_jax.corpus.text import quotes
from ring_jax.data.chat import Chat, History
from ring_jax.data.responses import LONGEST_RESPONSE, Context, Marker, Response, Responses, log_odds
from ring_jax.decode import passages
from ring_jax.decode.likelihood import next_token_logits
from ring_jax.decode.prefill import Prompts, padded_rows
from ring_jax.decode.sampler import Rules
from ring_jax.model.adapter import Adapter
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.parallel.hosts import to_numpy
from ring_jax.settings.answering import Search

FEWEST_SLOTS, FEWEST_CASES = 256, 4
_PROMPT_LENGTHS, FEW_LENGTHS = (16, 24, 32, 64, 96, 192), (32, 192)
_EARLIER_CHARACTERS = 200
_YES_OR_NO = re.compile(r"\W*(yes|no)\b(?=\W*$|[,.!;:])", re.I)


@dataclasses.dataclass(frozen=True)
class Case:
    context: Context
    question: str
    history: History = ()

    @property
    def earlier(self) -> list[str]:
        """The questions before it."""
        return [turn.content for turn in self.history if turn.role == "user"]


@dataclasses.dataclass(frozen=True)
class Judged:
    log_odds: np.ndarray
    """For each case, that its passage answers."""
    write: Callable[[Sequence[int], Search], list[Response]]
    """The responses to the cases with these numbers, whatever their odds."""


class Reader(Protocol):
    def judge(self, cases: Sequence[Case]) -> Judged: ...


def reader_of(model: Decoder, chat: Chat, adapter: Adapter | None, calibration: tuple[float, float] = (1, 0)) -> Reader:
    return Prompted(model, chat, calibration) if adapter is None else Adapted(model, Responses(chat), adapter)


def yes_or_no_in(text: str) -> Marker | None:
    said = _YES_OR_NO.match(text)
    return said and (Marker.YES if said[1].lower() == "yes" else Marker.NO)


@dataclasses.dataclass(frozen=True, eq=False)
class Adapted:
    """A passage is run once, however many of the cases have it, and an answer goes on from where it was judged."""

    model: Decoder
    responses: Responses
    adapter: Adapter

    @functools.cached_property
    def _adapted(self) -> Decoder:
        return self.model.adapted(self.adapter)

    def judge(self, cases: Sequence[Case]) -> Judged:
        responses, mesh = self.responses, self.model.execution.mesh
        numbers = {context: number for number, context in enumerate(dict.fromkeys(case.context for case in cases))}
        texts, rows = [*map(responses.passage, numbers)], padded_rows(max(len(cases), FEWEST_CASES), mesh)
        slots = max(FEWEST_SLOTS, 1 << (max(map(len, texts)) - 1).bit_length())
        order = np.resize([numbers[case.context] for case in cases], rows).tolist()
        prefix = passages.encode(self.model.for_decoding(), texts, order, slots)
        prompts = [responses.prompt(case.question, case.earlier) for case in cases]
        lengths = FEW_LENGTHS if self.model.backend.pads_cheaply or self.model.execution.steady else _PROMPT_LENGTHS
        padded = Prompts.of(prompts, rows, next(n for n in lengths if n >= max(map(len, prompts))), mesh)
        filled, logits = passages.ask(self._adapted.for_decoding(), prefix, padded, responses.markers, LONGEST_RESPONSE)
        logits = to_numpy(logits)[: len(cases)]

        def write(some: Sequence[int], search: Search) -> list[Response]:
            if not some:
                return []
            first = responses.markers[1:][logits[[*some], 1:].argmax(1)]
            rules = Rules.of(responses.chat.stop_ids, routing=Routing.BASIC)
            written = passages.respond(self._adapted, filled, some, first.tolist(), LONGEST_RESPONSE, rules, -1)
            return [
                responses.parse(tokens, cases[row].context, is_doubtful=chance < search.coverage)
                for row, (tokens, chance) in zip(some, written, strict=True)
            ]

        return Judged(log_odds(logits), write)


@dataclasses.dataclass(frozen=True, eq=False)
class Prompted:
    """The base model is asked, in its own chat template, whether the passage answers."""

    model: Decoder
    chat: Chat
    calibration: tuple[float, float] = (1, 0)
    """The scale and the offset that make log-odds of its preference for "Yes"."""

    @functools.cached_property
    def _no_and_yes(self) -> np.ndarray:
        spellings = (("No", "no", " No", " no"), ("Yes", "yes", " Yes", " yes"))
        return np.array([[self.chat.encode(word)[0] for word in words] for words in spellings], np.int32)

    def judge(self, cases: Sequence[Case]) -> Judged:
        def prompt(case: Case) -> list[int]:
            question = " ".join([*(earlier[-_EARLIER_CHARACTERS:] for earlier in case.earlier[-1:]), case.question])
            return self.chat.conversation(
                (),
                f"Passage: {case.context.units[0].title}\n{case.context.text}\n\nQuestion: {question}\n\n"
                "Is the answer to that question stated in the passage? Reply Yes or No.",
                0,
            )

        logits = next_token_logits(self.model, [*map(prompt, cases)], self._no_and_yes.ravel())
        no, yes = scipy.special.logsumexp(logits.reshape(len(cases), 2, -1), axis=-1).T
        scale, offset = self.calibration
        return Judged(scale * (yes - no) + offset, lambda some, search: self.write([cases[i] for i in some], search))

    def write(self, cases: Sequence[Case], search: Search) -> list[Response]:
        requests = [Request(case.question, case.context.as_unit, history=case.history) for case in cases]
        written = respond(self.model, self.chat, requests, search.max_answer_tokens) if cases else []
        texts = ((without_prompt(text), complete) for text, complete in written)
        return [
            Response(yes_or_no_in(text) or Marker.FACT, text if complete else quotes.finished(text), complete=complete)
            for text, complete in texts
        ]
