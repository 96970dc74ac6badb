"""Measures what an export recalls, beside the search of the run that it comes from."""

import dataclasses
from collections.abc import Sequence
from time import monotonic

import numpy as np

from ring_jax.answering.library import Library
from ring_jax.answering.paper import single_pass
from ring_jax.answering.records import Answer, Query
from ring_jax.console import doing
from ring_jax.corpus.questions.probes import make_probe
from ring_jax.corpus.records import Question, Unit
from ring_jax.evaluation.scores import METRICS, Scores, score
from ring_jax.ring import Ring
from ring_jax.settings.answering import Search

_FIRST_ROUND = 8
_SHOWN = ("evidence_recall", "has_answer")


@dataclasses.dataclass(frozen=True)
class Recall:
    """Both answered the same questions."""

    exported: Scores
    search: Scores
    available: int
    """How many questions there were, of which time may have allowed only some."""
    synthetic: bool

    @property
    def asked(self) -> int:
        return self.exported.groups["all"]["has_answer"].count

    def __str__(self) -> str:
        """As Markdown."""
        kind = (
            "probes that were not trained on, which are easier than real questions" if self.synthetic else "questions"
        )
        count = f"{self.asked:,}" + (f" of {self.available:,}" if self.asked < self.available else "")
        rows = [["", *map(METRICS.__getitem__, _SHOWN)], ["---"] * (1 + len(_SHOWN))]
        for name, scores in (("the export's single pass", self.exported), ("the run's own search", self.search)):
            rows.append([name, *(str(scores.groups["all"][metric]) for metric in _SHOWN)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
        trained = [
            f"\nIt was trained on {count} of them, which flatters it." for count in [self.exported.trained_on] if count
        ]
        return "\n".join([f"On {count} {kind}, with 95% intervals:\n", *table, *trained])


def probes(units: Sequence[Unit], count: int, seed: int) -> list[Question]:
    """A probe's own text decides whether it can be trained on, so these are new to every run."""
    rng = np.random.default_rng(seed)
    made = (
        make_probe(units[index], int(index), rng, "test")
        for index in np.resize(range(len(units)), count if units else 0)
    )
    return [Question(probe.question, (probe.answer,)) for probe in made]


def as_exported(ring: Ring, questions: Sequence[str]) -> list[Answer]:
    """What another server would answer: every expert behind one router, no route held, and nothing withheld."""
    library, limit = ring.library, ring.settings.search.max_answer_tokens
    catalog = dataclasses.replace(library.catalog, withholds=False)
    memory = dataclasses.replace(library.memories[0], model=library.model, shape=library.shape, catalog=catalog)
    search = Search(
        single_pass=True,
        hold_route=False,
        decline=False,
        unverified=True,
        max_answer_tokens=limit,
        max_general_tokens=limit,
    )
    return single_pass.answers(Library([memory]), [*map(Query, questions)], search)


def measure(exported: Ring, run: Ring, questions: Sequence[Question], seconds: float, *, synthetic: bool) -> Recall:
    """Takes questions in a random order: a few, and then as many as fit in `seconds` at the rate so far."""
    order = [questions[index] for index in np.random.default_rng(run.settings.seed).permutation(len(questions))]
    theirs: list[Answer] = []
    ours: list[Answer] = []
    began, count = monotonic(), _FIRST_ROUND
    with doing("measuring what it recalls", seconds, "seconds") as work:
        while texts := [question.question for question in order[len(ours) :][:count]]:
            theirs += as_exported(exported, texts)
            ours += run.ask_all(texts, max_general_tokens=run.settings.search.max_answer_tokens)
            work.done = spent = monotonic() - began
            count = int(np.clip((seconds - spent) / spent * len(ours), 0, run.library.batch))
    asked = order[: len(ours)]
    scores = score(asked, theirs, exported.library.catalog), score(asked, ours, run.library.catalog)
    return Recall(*scores, len(questions), synthetic)
