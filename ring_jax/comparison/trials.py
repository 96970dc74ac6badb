"""Puts a method through the questions, the clock, the stress tests and the layer scores."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from ring_jax.answering.records import Answer, Evidence, Passage
from ring_jax.comparison import stress
from ring_jax.comparison.layers import Known, knowledge_scores
from ring_jax.comparison.parts import adapters
from ring_jax.comparison.parts.indexes import Hits
from ring_jax.comparison.parts.method import Method
from ring_jax.comparison.parts.parametric import Adapting
from ring_jax.comparison.parts.readers import Reader
from ring_jax.comparison.rivals import Rivals
from ring_jax.console import warn
from ring_jax.evaluation.matching import has_answer

_ADAPTERS_COMPARED = 8


@dataclasses.dataclass(frozen=True)
class Trial:
    """All that was measured of one method. Nothing has been scored but the stress tests."""

    answers: list[Answer]
    figures: dict[str, float]
    stressed: dict[str, list[bool]]
    layers: list[float]
    seconds: float = 0.0
    """What all this took, with building the method. Work that methods share counts for the first to need it."""

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        nested = {"evidence": Evidence, "nearest": Passage}
        answers = [
            Answer(**one | {name: kind(**one[name]) for name, kind in nested.items() if one.get(name)})
            for one in values["answers"]
        ]
        return cls(answers, values["figures"], values["stressed"], values["layers"], values["seconds"])


def spread(count: int, among: int) -> list[int]:
    """Evenly, since a file of questions is often in the order of its documents."""
    return np.linspace(0, among, min(count, among), endpoint=False, dtype=int).tolist()


def latency(method: Method, question: str) -> tuple[float, float]:
    """Seconds to the answer's first token and to its end, for one question alone, once it has been compiled for."""
    moments: list[float] = []
    compiled: list[str] = []

    def watch(answer: Answer) -> None:
        if answer.answer:
            moments.append(time.perf_counter())

    def listen(event: str, duration_secs: float, **_: object) -> None:
        if "/compile/" in event:
            compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for _ in range(2):
            moments.clear()
            began = time.perf_counter()
            method.ask(question, watch=watch)
            ended = time.perf_counter()
            if not compiled:
                break
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    return min([*moments, ended]) - began, ended - began


class Trials:
    def __init__(self, rivals: Rivals) -> None:
        self._rivals, self._questions, self._settings = rivals, rivals.gold, rivals.settings.measures
        self._stressed: dict[Reader, dict[str, list[bool]]] = {}  # The retrievers that share a reader share these.
        self._layers: Known = {}  # The base model's.

    def __call__(self, method: Method) -> Trial:
        texts, reader = [question.question for question in self._questions], method.reader
        found = method.find(texts)
        if method.finder and not any(found):
            warn("No passage was found for any question. Is Retrieval.floor on the scale of this method's scores?")
        answers = reader.read(texts, found)
        figures = {"stored_bytes": method.stored_bytes, "training_seconds": method.training_seconds}
        if times := [latency(method, texts[i]) for i in spread(self._settings.timed, len(texts))]:
            figures["first_token_seconds"], figures["answer_seconds"] = map(statistics.median, zip(*times, strict=True))
        stressed = self._stress(reader) if method.finder and self._settings.stressed else {}
        if isinstance(reader, Adapting):
            stressed = stressed | {"wrong_adapters": self.with_wrong_adapters(reader, found)}
            units = self._rivals.passages.units
            if len(some := [units[i] for i in spread(_ADAPTERS_COMPARED, len(units))]) > 1:
                figures["adapter_cosine"] = adapters.mean_cosine(reader.adapters_of(some))
        traces = [reader.trace(answers[i], found[i]) for i in spread(self._settings.layers, len(texts))]
        known = {name: value for name, value in figures.items() if value is not None}
        of_base = all(trace.model is self._rivals.base.model for trace in traces)
        layers = knowledge_scores(traces, len(method.chat.opening), self._layers if of_base else None)
        return Trial(answers, known, stressed, layers)

    @functools.cached_property
    def _cases(self) -> list[stress.Case]:
        chosen = [self._questions[i] for i in spread(self._settings.stressed, len(self._questions))]
        return stress.cases(chosen, self._questions, self._rivals.gold_units, self._rivals.streams.data.units)

    def _stress(self, reader: Reader) -> dict[str, list[bool]]:
        if reader not in self._stressed:
            answers = reader.read([case.question for case in self._cases], [case.hits for case in self._cases])
            results = self._stressed[reader] = {}
            for case, answer in zip(self._cases, answers, strict=True):
                for measure, wanted in case.answers.items():
                    results.setdefault(measure, []).append(has_answer(answer.answer, wanted))
        return self._stressed[reader]

    def with_wrong_adapters(self, reader: Adapting, found: Sequence[Hits]) -> list[bool]:
        """Every question, with as many adapters as it had, but of unrelated passages. Its prompt stays as it was."""
        rivals, rng, texts = self._rivals, np.random.default_rng(0), [one.question for one in self._questions]
        wrong = {
            one.question: stress.unrelated(one, rivals.gold_units[one], rivals.passages.units, len(hits), rng)
            for one, hits in zip(self._questions, found, strict=True)
        }
        answers = dataclasses.replace(reader, instead=wrong).read(texts, found)
        return [has_answer(answer.answer, one.answers) for one, answer in zip(self._questions, answers, strict=True)]
