"""RAG-Sequence and RAG-Token (Lewis et al., 2020): the generator sees each passage apart, and they are summed out."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ring_jax.baselines.indexes import Hits
from ring_jax.baselines.readers import Prompted, Trace, answered, in_batches
from ring_jax.baselines.settings import Marginal
from ring_jax.inference.answering import Answer, Watch
from ring_jax.inference.likelihood import branch_log_likelihoods
from ring_jax.inference.prefill import chunked
from ring_jax.inference.reading import Request, ShowTexts, write


@dataclasses.dataclass(frozen=True, eq=False)
class Marginalising:
    prompted: Prompted
    settings: Marginal
    by_token: bool

    def read(self, questions: Sequence[str], found: Sequence[Hits], watch: Watch | None = None) -> list[Answer]:
        if not self.by_token:
            return [*map(answered, questions, self._by_sequence(questions, found, afresh=bool(watch)), found)]
        size = max(1, self.prompted.batch // max(1, *map(len, found)))
        return in_batches(self._by_token, questions, found, size, watch)

    def trace(self, answer: Answer, hits: Hits) -> Trace:
        return self.prompted.trace(answer, sorted(hits, key=lambda hit: -hit.score)[:1])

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

    def _by_token(self, questions: Sequence[str], found: Sequence[Hits], show: ShowTexts | None) -> list[str]:
        reader, (requests, owners, log_priors) = self.prompted, self._rows(questions, found)
        firsts = np.searchsorted(owners, range(len(questions))).tolist()
        mixture = np.equal.outer(owners, owners) * np.exp(log_priors)
        watch = (lambda texts: show([texts[row] for row in firsts])) if show else None
        outputs = write(reader.model, reader.chat, requests, reader.limit, watch, mixture)
        return [reader.chat.decode(outputs[row]).strip() for row in firsts]

    def _by_sequence(self, questions: Sequence[str], found: Sequence[Hits], *, afresh: bool) -> list[str]:
        """Of a question's outputs y, the one with the highest Σ p(z|x) p(y|x,z). The copy bonus is part of p(y|x,z)."""
        reader, (requests, owners, log_priors) = self.prompted, self._rows(questions, found)
        outputs = [*map(tuple, reader.outputs(requests, afresh=afresh))]
        totals: list[dict[tuple[int, ...], float]] = [{} for _ in questions]
        for owner, output in zip(owners, outputs, strict=True):
            totals[owner][output] = -np.inf
        trees = {
            row: (
                reader.chat.prompt(requests[row].text),
                [*totals[owner]] if self.settings.thorough else [outputs[row]],
            )
            for row, owner in enumerate(owners)
            if len(totals[owner]) > 1
        }
        by_length = sorted(trees, key=lambda row: len(trees[row][0]) + sum(map(len, trees[row][1])))
        for rows in chunked(by_length, max(1, reader.batch // 4)):
            bonuses = [requests[i].bonuses(reader.chat) for i in rows]
            scored = branch_log_likelihoods(reader.model, [trees[i] for i in rows], bonuses)
            for row, scores in zip(rows, scored, strict=True):
                own = totals[owners[row]]
                for output, score in zip(trees[row][1], scores, strict=True):
                    own[output] = np.logaddexp(own[output], log_priors[row] + score)
        return [reader.chat.decode(max(own, key=own.__getitem__)).strip() for own in totals]
