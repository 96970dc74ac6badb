"""An evaluation, with what it was of, as text or JSON."""

import dataclasses
from typing import Any

from ring_jax.evaluation.scores import GROUPS, METRICS, Scores


@dataclasses.dataclass(frozen=True)
class Report:
    stage: str
    questions: str
    """Where the questions came from."""
    protocol: str
    search: str
    scores: Scores

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "scores"} | self.scores.to_json()

    def __str__(self) -> str:
        scores = self.scores
        lines = [
            f"Stage:     {self.stage}",
            f"Questions: {self.questions}",
            f"Protocol:  {self.protocol}",
            f"Search:    {self.search}",
            f"Answers:   {scores.answer_words:.1f} words on average. Brackets hold 95% intervals.",
        ]
        if scores.failed_judge_calls:
            lines.append(f"Judge:     {scores.failed_judge_calls} calls failed, and are left out of its figure.")
        total = scores.groups["all"]["has_answer"].count
        for group, estimates in scores.groups.items():
            count = estimates["declined"].count
            if group in ("all", "unanswerable") or count < total:
                shown = {
                    name: e for name, e in estimates.items() if name != "declined" or e.value or len(estimates) == 1
                }
                lines += ["", f"{GROUPS[group].capitalize()} ({count})"]
                lines += [f"  {METRICS[name]:<16} {estimate}" for name, estimate in shown.items()]
        return "\n".join(lines)
