"""RAG-Sequence and RAG-Token (Lewis et al., 2020): the generator sees each passage apart, and they are summed out."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ring_jax.answering.generation import Request, ShowTexts, write
from ring_jax.answering.records import Answer, Watch
from ring_jax.comparison.parts.indexes import Hits
from ring_jax.comparison.parts.readers import Prompted, Trace, answered, in_batches
from ring_jax.comparison.settings import Marginal
from ring_jax.decode.likelihood import branch_log_likelihoods
from ring_jax.decode.prefill import chunked

# The likeliest token has at least 1 / vocabulary, and a passage with a lower log prior is lost in that sum's rounding.
_NEGLIGIBLE = -30.0

Totals = dict[tuple[int, ...], float]


def _is_settled(totals: Totals, log_priors_left: np.ndarray) -> bool:
    """A passage can add no more than its prior to an output's total, so a greater lead than theirs is safe."""
    best, *others = sorted(totals.values(), reverse=True)
    return not others or best > np.logaddexp.reduce([others[0], *log_priors_left])


@dataclasses.dataclass(frozen=True, eq=False)
class Marginalising:
    prompted: Prompted
    settings: Marginal
    by_token: bool

    def read(self, questions: Sequence[str], found: Sequence[Hits], watch: Watch | None = None) -> list[Answer]:
        if self.by_token:
            show = (lambda answer: watch(answered(answer.question, answer.answer, found[0]))) if watch else None
            return [*map(answered, questions, self._by_token(questions, [*map(self._weighty, found)], show), found)]
        answers = [*map(answered, questions, self._by_sequence(questions, found, afresh=bool(watch)), found)]
        if watch:  # Nothing is settled until the candidates have been scored.
            watch(answers[0])
        return answers

    def trace(self, answer: Answer, hits: Hits) -> Trace:
        return self.prompted.trace(answer, sorted(hits, key=lambda hit: -hit.score)[:1])

    def _weighty(self, hits: Hits) -> Hits:
        floor = max((hit.score for hit in hits), default=0) + _NEGLIGIBLE * self.settings.temperature
        return [hit for hit in hits if hit.score >= floor]

    def _rows(self, questions: Sequence[str], found: Sequence[Hits]) -> tuple[list[Request], list[int], np.ndarray]:
        """A request for each passage of a question, or one with none. Also whose each is, and its log p(z|x)."""
        requests, owners, log_priors = [], [], []
        for owner, (question, hits) in enumerate(zip(questions, found, strict=True)):
            own = [self.prompted.request(question, [hit]) for hit in hits] or [Request(question)]
            requests += own
            owners += [owner] * len(own)
            scores = np.array([hit.score for hit in hits] or [0]) / self.settings.temperature
            log_priors.append(scores - np.logaddexp.reduce(scores))
        return requests, owners, np.concatenate(log_priors)

    def _by_token(self, questions: Sequence[str], found: Sequence[Hits], watch: Watch | None) -> list[str]:
        answers: dict[int, Answer] = {}
        if lone := [i for i, hits in enumerate(found) if len(hits) <= 1]:  # For these it is plain RAG.
            read = self.prompted.read([questions[i] for i in lone], [found[i] for i in lone], watch)
            answers.update(zip(lone, read, strict=True))
        if several := [i for i in range(len(questions)) if i not in answers]:
            size = max(1, self.prompted.batch // max(map(len, found)))
            read = in_batches(self._mixed, [questions[i] for i in several], [found[i] for i in several], size, watch)
            answers.update(zip(several, read, strict=True))
        return [answers[i].answer for i in range(len(questions))]

    def _mixed(self, questions: Sequence[str], found: Sequence[Hits], show: ShowTexts | None) -> list[str]:
        reader, (requests, owners, log_priors) = self.prompted, self._rows(questions, found)
        firsts = np.searchsorted(owners, range(len(questions))).tolist()
        mixture = np.equal.outer(owners, owners) * np.exp(log_priors)
        watch = (lambda texts: show([texts[row] for row in firsts])) if show else None
        outputs = write(reader.model, reader.chat, requests, reader.limit, watch, mixture)
        return [reader.chat.reply(outputs[row]) for row in firsts]

    def _by_sequence(self, questions: Sequence[str], found: Sequence[Hits], *, afresh: bool) -> list[str]:
        """Of a question's outputs y, the one with the highest Σ p(z|x) p(y|x,z). The copy bonus is part of p(y|x,z)."""
        reader, (requests, owners, log_priors) = self.prompted, self._rows(questions, found)
        outputs = [*map(tuple, reader.outputs(requests, afresh=afresh))]
        totals: list[Totals] = [{} for _ in questions]
        for owner, output in zip(owners, outputs, strict=True):
            totals[owner][output] = -np.inf
        unscored: list[list[int]] = [[] for _ in questions]
        for row in np.argsort(log_priors).tolist():
            unscored[owners[row]].append(row)
        while rows := [
            left.pop()
            for own, left in zip(totals, unscored, strict=True)
            if left and not _is_settled(own, log_priors[left])
        ]:
            candidates = [[*totals[owners[row]]] if self.settings.thorough else [outputs[row]] for row in rows]
            scored = self._log_likelihoods([requests[row] for row in rows], candidates)
            for row, some, scores in zip(rows, candidates, scored, strict=True):
                own = totals[owners[row]]
                for output, score in zip(some, scores, strict=True):
                    own[output] = np.logaddexp(own[output], log_priors[row] + score)
        return [reader.chat.reply(max(own, key=own.__getitem__)) for own in totals]

    def _log_likelihoods(
        self, requests: Sequence[Request], candidates: Sequence[Sequence[tuple[int, ...]]]
    ) -> list[list[float]]:
        """Of each request's candidates. Those of like length share a batch."""
        reader, scored = self.prompted, dict[int, list[float]]()
        trees = [(reader.chat.prompt(one.text), some) for one, some in zip(requests, candidates, strict=True)]
        by_length = sorted(range(len(trees)), key=lambda i: len(trees[i][0]) + sum(map(len, trees[i][1])))
        for some in chunked(by_length, max(1, reader.batch // 4)):
            bonuses = [requests[i].bonuses(reader.chat) for i in some]
            scores = branch_log_likelihoods(reader.model, [trees[i] for i in some], bonuses)
            scored.update(zip(some, scores, strict=True))
        return [scored[i] for i in range(len(trees))]
