"""RAG-Sequence and RAG-Token (Lewis et al., 2020): the generator sees each passage apart, and they are summed out."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from ring_jax.baselines.indexes import Hits
from ring_jax.baselines.readers import Prompted, Trace, in_batches
from ring_jax.baselines.settings import Marginal
from ring_jax.inference.answering import Answer, Watch
from ring_jax.inference.likelihood import log_likelihoods
from ring_jax.inference.prefill import chunked
from ring_jax.inference.reading import ShowTexts
from ring_jax.inference.sampler import generate
from ring_jax.model.experts import Routing


@dataclasses.dataclass(frozen=True, eq=False)
class Marginalising:
    prompted: Prompted
    settings: Marginal
    by_token: bool

    def read(self, questions: Sequence[str], found: Sequence[Hits], watch: Watch | None = None) -> list[Answer]:
        size = max(1, self.prompted.batch // max(1, *map(len, found)))
        return in_batches(self._texts, questions, found, size, watch)

    def trace(self, answer: Answer, hits: Hits) -> Trace:
        return self.prompted.trace(answer, sorted(hits, key=lambda hit: -hit.score)[:1])

    def _texts(self, questions: Sequence[str], found: Sequence[Hits], show: ShowTexts | None) -> list[str]:
        """Each question has a row for each of its passages, or one with none."""
        reader, chat = self.prompted, self.prompted.chat
        rows = [(i, one) for i, hits in enumerate(found) for one in [[hit] for hit in hits] or [[]]]
        requests = [reader.request(questions[i], one) for i, one in rows]
        prompts, owners = [chat.prompt(request.text) for request in requests], np.array([i for i, _ in rows])
        scores = np.array([one[0].score if one else 0 for _, one in rows]) / self.settings.temperature
        together = owners[:, None] == owners
        priors = np.asarray(jax.nn.softmax(np.where(together, scores, -np.inf)))

        def texts(outputs: list[list[int]], chosen: Sequence[int]) -> list[str]:
            return [chat.decode(outputs[row]).strip() for row in chosen]

        firsts = np.searchsorted(owners, range(len(questions))).tolist()
        outputs = generate(
            reader.model,
            prompts,
            reader.limit,
            chat.stop_ids,
            routing=Routing.BASIC,
            bonuses=[request.bonuses(chat) for request in requests],
            mixture=priors if self.by_token else None,
            watch=(lambda outputs: show(texts(outputs, firsts))) if show and self.by_token else None,
        )
        if self.by_token:
            return texts(outputs, firsts)
        totals = self._marginals(prompts, outputs, priors, together)
        return texts(outputs, [int(np.where(together[first], totals, -np.inf).argmax()) for first in firsts])

    def _marginals(
        self, prompts: list[list[int]], outputs: list[list[int]], priors: np.ndarray, together: np.ndarray
    ) -> np.ndarray:
        """log Σ p(z|x) p(y|x,z) for each row's output y. The copy bonus has no part in it."""
        same = together & np.array([[one == other for other in outputs] for one in outputs])
        # Only the first of equal outputs is scored, and nothing where a question has just one.
        contested = (same.argmax(1) == np.arange(len(outputs))) & (same != together).any(1)
        scored = (together if self.settings.thorough else same) & contested[:, None]
        pairs = [(prompts[z], outputs[y]) for y, z in zip(*np.nonzero(scored), strict=True)]
        likelihoods = np.where(together & (same == together).all(1, keepdims=True), 0.0, -np.inf)
        batches = chunked(pairs, max(1, self.prompted.batch // 4))
        likelihoods[scored] = [x for some in batches for x in log_likelihoods(self.prompted.model, some, Routing.BASIC)]
        return np.logaddexp.reduce(likelihoods + np.log(priors.clip(1e-30)), axis=1)
