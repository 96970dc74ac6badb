"""What trains the reader: likelihood in SFT, and reward in RL."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.model.index import unit_scores
from ring_jax.model.reader import NEVER, Finding, Kind, Opinion, overlap
from ring_jax.search.settings import Search
from ring_jax.training.cases import Cases
from ring_jax.training.losses import Metrics, finder_loss
from ring_jax.training.rewards import RewardWeights

_STAKES = {Kind.ANSWERS: 1.0, Kind.LACKS: 2.0, Kind.UNRELATED: 4.0, Kind.NEEDLESS: 2.0}
"""What a wrong verdict costs on each kind of request. They put the decision at `Search.threshold`'s default."""


def _opinion(model: Decoder, cases: Cases, found: Finding) -> Opinion:
    assert model.reader is not None
    # A run's own `Search` settings may change between launches, so training takes the default.
    return model.reader(cases.sight, found, Search.opening_bonus, jax.random.key(cases.seed))


def _verdict_loss(opinion: Opinion, cases: Cases) -> Array:
    stakes = jnp.array([_STAKES[kind] for kind in Kind])[cases.kinds]
    return -jnp.sum(cases.weights * stakes * jnp.take_along_axis(opinion.kinds[:, 0], cases.kinds[:, None], 1)[:, 0])


def supervised_loss(model: Decoder, cases: Cases, routing: Routing) -> tuple[Array, Metrics]:
    """The finder's cross-entropy, and the reader's: on the verdict, and on the answer wherever it stands."""
    opinion, golds = _opinion(model, cases, cases.found), cases.golds[:, 0]
    known = golds[..., 0] >= 0
    right = jax.vmap(lambda spans, own: spans[own[:, 0], own[:, 1]])(opinion.spans[:, 0], golds)
    span = -jnp.sum(cases.weights * known.any(-1) * jax.nn.logsumexp(jnp.where(known, right, NEVER), axis=-1))
    verdict, (finder, metrics) = _verdict_loss(opinion, cases), finder_loss(model, cases.queries, routing)
    return finder + span + verdict, metrics | {"span_loss": span, "verdict_loss": verdict}


@dataclasses.dataclass(frozen=True)
class ExpectedReward:
    """Minus the mean reward of picking a candidate, and then quoting from it or abstaining.

    A group is every response that there is, each with its probability. So nothing is sampled, no group is all alike,
    and the gradient is the one that GSPO's first update estimates. Reward alone would drive every verdict to 0 or 1, so
    SFT's loss on the verdict is kept.
    """

    rewards: RewardWeights

    def __call__(self, model: Decoder, cases: Cases, routing: Routing) -> tuple[Array, Metrics]:
        assert model.index is not None
        by_unit, _ = unit_scores([model.index.finder[...]], cases.queries.codes)
        is_it = cases.numbers[..., None] == jnp.arange(by_unit.shape[-1])  # Unlike a gather, this shards by unit.
        scores = jnp.where(cases.numbers >= 0, jnp.sum(by_unit[:, None] * is_it, axis=-1), cases.found.score)
        opinion = _opinion(model, cases, cases.found.replace(score=scores))
        picks = jax.nn.softmax(jnp.where(cases.sight.real.any(-1), opinion.merit, NEVER))

        def mean_f1(spans: Array, words: Array, golds: Array) -> Array:
            f1, _ = overlap(words, jnp.moveaxis(jnp.indices(spans.shape), 0, -1), golds)
            return jnp.sum(jnp.exp(spans) * jnp.max(f1 * (golds[:, 0] >= 0), axis=-1))

        f1, kinds = jax.vmap(jax.vmap(mean_f1))(opinion.spans, cases.sight.words, cases.golds), jnp.exp(opinion.kinds)
        needless, quotes = kinds[..., Kind.NEEDLESS], kinds[..., Kind.ANSWERS]
        wanted = [cases.kinds[:, None] == kind for kind in (Kind.ANSWERS, Kind.NEEDLESS)]
        answer = jnp.select(wanted, [quotes * f1, needless], 1 - quotes - needless)
        answer, search = (jnp.sum(cases.weights[:, None] * picks * one) for one in (answer, cases.picking))
        total = self.rewards.answer * answer + self.rewards.search * search
        metrics = {"reward/total": total, "reward/answer": answer, "reward/search": search}
        return _verdict_loss(opinion, cases) - total, metrics
