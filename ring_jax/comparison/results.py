"""The results of a comparison: each method's figures, with intervals and paired differences."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ring_jax.comparison.advice import advice
from ring_jax.comparison.trials import Trial
from ring_jax.corpus.records import Question
from ring_jax.corpus.store.catalogs import Catalogs
from ring_jax.corpus.text.words import find_words
from ring_jax.evaluation.intervals import Estimate, paired_difference, proportion
from ring_jax.evaluation.judges import Judge
from ring_jax.evaluation.matching import normalise
from ring_jax.evaluation.scores import measure, score

# For each table, the key and heading of each column.
TABLES = {
    "Accuracy": {
        "has_answer": "HasAnswer",
        "difference": "less {reference}'s",
        "exact_match": "exact match",
        "f1": "F1",
        "answer_words": "words",
        "evidence_recall": "evidence recall",
        "has_answer_when_missed": "HasAnswer when missed",
        "declined": "declined",
        "judge": "judge",
        "distinct_1": "distinct-1",
        "distinct_2": "distinct-2",
    },
    "Cost": {
        "first_token_seconds": "first token",
        "answer_seconds": "whole answer",
        "training_seconds": "training",
        "stored_bytes": "stored",
    },
    "HasAnswer under stress": {
        "given_gold": "gold passage",
        "given_noise": "gold and two irrelevant",
        "given_irrelevant": "one irrelevant",
        "follows_contradiction": "follows a contradiction",
        "resists_contradiction": "resists it",
        "wrong_adapters": "wrong adapters",
        "adapter_gain": "right less wrong",
        "adapter_cosine": "cosine between adapters",
    },
}
_PAIRED = {"has_answer": "difference", "f1": "f1_difference", "evidence_recall": "evidence_recall_difference"}


def distinct(responses: Sequence[str], n: int) -> float:
    """The share of all the responses' n-grams that are different."""
    sentences = (normalise(response).split() for response in responses)
    grams = [tuple(words[i : i + n]) for words in sentences for i in range(len(words) - n + 1)]
    return len(set(grams)) / max(len(grams), 1)


@dataclasses.dataclass(frozen=True)
class Scored:
    trial: Trial
    rows: list[dict[str, float]]
    """Each question's scores."""
    estimates: dict[str, Estimate]
    figures: dict[str, float]

    @property
    def right(self) -> list[bool]:
        return [bool(row["has_answer"]) for row in self.rows]


def scored(trial: Trial, questions: Sequence[Question], catalog: Catalogs, judge: Judge | None) -> Scored:
    scores, rows = score(questions, trial.answers, catalog, judge), [*map(measure, questions, trial.answers)]
    estimates = {name: one for name, one in scores.groups["all"].items() if name in TABLES["Accuracy"]}
    if not estimates["declined"].value:
        del estimates["declined"]
    if not any(answer.evidence or answer.searched for answer in trial.answers):
        del estimates["evidence_recall"]
    elif missed := [bool(row["has_answer"]) for row in rows if not row["evidence_recall"]]:
        estimates["has_answer_when_missed"] = proportion(missed)
    estimates |= {name: proportion(flags) for name, flags in trial.stressed.items()}
    if wrong := trial.stressed.get("wrong_adapters"):
        estimates["adapter_gain"] = paired_difference([row["has_answer"] for row in rows], wrong)
    said = [answer.answer for answer in trial.answers if not answer.declined]
    figures = {f"distinct_{n}": distinct(said, n) for n in (1, 2)}
    figures["answer_words"] = sum(len(find_words(text)) for text in said) / max(len(said), 1)
    figures |= {"failed_judge_calls": scores.failed_judge_calls} if judge else {}
    return Scored(trial, rows, estimates, figures | trial.figures)


@dataclasses.dataclass(frozen=True, repr=False)
class Results:
    questions: Sequence[Question]
    methods: Mapping[str, Scored]
    failed: Mapping[str, str]
    """The cause, for each method that did not finish."""
    about: Mapping[str, Any]
    seconds: float = 0.0
    """What the comparison took, with the time of the methods that an earlier command had finished."""

    @property
    def reference(self) -> str:
        """The method that differences are taken from."""
        return "ring" if "ring" in self.methods else next(iter(self.methods), "")

    def estimates(self, name: str) -> dict[str, Estimate]:
        own, other = self.methods[name], self.methods[self.reference]
        return own.estimates | {
            paired: paired_difference([row[key] for row in own.rows], [row[key] for row in other.rows])
            for key, paired in _PAIRED.items()
            if name != self.reference and key in own.estimates and key in other.estimates
        }

    @property
    def advice(self) -> str:
        """One sentence on which method to choose."""
        right = {name: one.right for name, one in self.methods.items() if name != "oracle"}  # It is told the answers.
        return advice(right, self.answer_seconds)

    @property
    def answer_seconds(self) -> dict[str, float]:
        """Of the methods that were timed."""
        return {name: x.figures["answer_seconds"] for name, x in self.methods.items() if "answer_seconds" in x.figures}

    def to_json(self) -> dict[str, Any]:
        estimates = {name: self.estimates(name) for name in self.methods}
        return {
            "advice": self.advice,
            "methods": {
                name: {key: one.value for key, one in estimates[name].items()} | method.figures
                for name, method in self.methods.items()
            },
            "intervals": {name: {key: vars(one) for key, one in its.items()} for name, its in estimates.items()},
            "layers": {name: method.trial.layers for name, method in self.methods.items()},
            "reference": self.reference,
            "seconds": {"whole": self.seconds, "methods": {name: x.trial.seconds for name, x in self.methods.items()}},
            "failed": dict(self.failed),
            **self.about,
        }

    def answers(self) -> list[dict[str, Any]]:
        return [
            {"method": name, "question": gold.question, "answers": list(gold.answers), "answer": answer.answer}
            | {"evidence": answer.evidence and vars(answer.evidence), "source": answer.source}
            | {key: row[key] for key in ("has_answer", "exact_match", "f1", "evidence_recall", "declined")}
            for name, method in self.methods.items()
            for gold, answer, row in zip(self.questions, method.trial.answers, method.rows, strict=True)
        ]

    def tables(self) -> dict[str, list[list[str]]]:
        """Headings, and then rows. Rows and columns that would be empty are left out."""
        tables = {}
        for title, columns in TABLES.items():
            cells = {name: self._cells(name) for name in self.methods}
            keys = [key for key in columns if any(key in its for its in cells.values())]
            rows = [[name, *(its.get(key, "") for key in keys)] for name, its in cells.items() if its.keys() & keys]
            if rows:
                tables[title] = [["method", *(columns[key].format(reference=self.reference) for key in keys)], *rows]
        return tables

    def _cells(self, name: str) -> dict[str, str]:
        estimates = self.estimates(name)
        cells = {key: f"{one.value:.1%}" for key, one in estimates.items()} | {
            "has_answer": str(estimates["has_answer"])
        }
        for key in estimates.keys() & {"difference", "adapter_gain"}:
            gap = estimates[key]
            cells[key] = f"{100 * gap.value:+.1f} ({100 * gap.low:+.1f} to {100 * gap.high:+.1f})"
        return cells | {key: _shown(key, value) for key, value in self.methods[name].figures.items()}

    def __repr__(self) -> str:
        """The tables, aligned for a terminal, and then the advice. It is Markdown too."""
        lines = [f"{len(self.questions)} questions. Brackets hold 95% intervals."]
        for title, rows in self.tables().items():
            widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
            ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
            lines += ["", f"{title}:", "", *(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in ruled)]
        return "\n".join([*lines, "", self.advice])


def _shown(key: str, value: float) -> str:
    if key.endswith("_seconds"):
        return f"{value:.2f} s" if value < 100 else f"{value / 60:.0f} min"
    if key.endswith("_bytes"):
        return f"{value / 1e6:,.2f} MB"
    return f"{value:.1f}" if key == "answer_words" else f"{value:.2f}"
