"""The one scorer: from answers and gold questions to figures with intervals."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ring_jax.evaluation import matching
from ring_jax.evaluation.intervals import Estimate, mean, proportion
from ring_jax.evaluation.judges import Case, Judge

if TYPE_CHECKING:
    from ring_jax.answering.records import Answer
    from ring_jax.corpus.records import Question
    from ring_jax.corpus.store.catalogs import Catalogs

METRICS = {
    "has_answer": "HasAnswer",
    "exact_match": "exact match",
    "f1": "F1",
    "evidence_recall": "evidence recall",
    "format": "format rate",
    "verified": "verified",
    "declined": "declined",
    "judge": "judge",
}
GROUPS = {
    "all": "all questions",
    "questions": "documents with real training questions",
    "probes": "documents with probes only",
    "neither": "documents kept out of SFT and RL",
    "unknown": "documents not named, or not in the run",
    "verified": "answers with verified evidence",
    "unverified": "answers without",
    "unanswerable": "questions with no answer, which count in no other group",
}


@dataclasses.dataclass(frozen=True)
class Scores:
    groups: dict[str, dict[str, Estimate]]
    """Metrics for each group of `GROUPS` that has questions."""
    answer_words: float
    trained_on: int
    """How many of the questions the run was trained on."""
    failed_judge_calls: int

    def to_json(self) -> dict[str, Any]:
        overall = {name: estimate.value for name, estimate in self.groups["all"].items()}
        return overall | dataclasses.asdict(self)


def score(
    questions: Sequence[Question], answers: Sequence[Answer], catalog: Catalogs, judge: Judge | None = None
) -> Scores:
    pairs = list(zip(questions, answers, strict=True))
    rows = [measure(question, answer) for question, answer in pairs]
    if judge:
        cases = [
            Case(
                question.question,
                question.answers,
                answer.response,
                answer.evidence.content if answer.evidence else "",
            )
            for question, answer in pairs
        ]
        rows = [
            row if verdict is None or "f1" not in row else row | {"judge": verdict}
            for row, verdict in zip(rows, judge(cases), strict=True)
        ]
    memberships = [
        ("all", catalog.coverage(question.document) or "unknown", "verified" if answer.verified else "unverified")
        if question.answers
        else ("unanswerable",)
        for question, answer in pairs
    ]
    members = {group: [row for row, its in zip(rows, memberships, strict=True) if group in its] for group in GROUPS}
    return Scores(
        groups={group: _estimates(its) for group, its in members.items() if its},
        answer_words=sum(len(answer.answer.split()) for answer in answers) / len(answers),
        trained_on=sum(catalog.trained_on(question.question) for question in questions),
        failed_judge_calls=sum("judge" not in row and "f1" in row for row in rows) if judge else 0,
    )


def measure(question: Question, answer: Answer) -> dict[str, float]:
    response, gold = answer.response, question.answers
    if not gold:
        return {"declined": answer.declined}
    return {
        "has_answer": matching.has_answer(response, gold),
        "exact_match": matching.exact_match(response, gold),
        "f1": matching.f1(response, gold),
        "evidence_recall": bool(
            answer.verified and answer.evidence and matching.has_answer(answer.evidence.content, gold)
        ),
        "format": answer.well_formed,
        "verified": answer.verified,
        "declined": answer.declined,
    }


def _estimates(rows: Sequence[dict[str, float]]) -> dict[str, Estimate]:
    columns = {name: [row[name] for row in rows if name in row] for name in METRICS}
    return {
        name: mean(values) if name == "f1" else proportion([*map(bool, values)])
        for name, values in columns.items()
        if values
    }
