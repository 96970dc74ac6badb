"""Joint training of RAG's query encoder and generator. The passages' vectors stay as they were indexed."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ring_jax.answering.generation import reading_prompt
from ring_jax.comparison.parts import tuning
from ring_jax.comparison.parts.retrieval import Retriever
from ring_jax.comparison.settings import Marginal
from ring_jax.data.batch import Batch, Layout
from ring_jax.data.packing import single_row
from ring_jax.data.streams import Streams
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.parallel.sharding import replicated, round_up
from ring_jax.settings.training import StageSettings
from ring_jax.training.embedder import Encoded
from ring_jax.training.losses import Metrics, target_log_probs
from ring_jax.training.optimizer import make_optimizer
from ring_jax.training.step import Objective, Stage

QUERY_ENCODER = "query_encoder"
"""The attribute under which the encoder rides on the decoder, so that the one loop trains both."""


class Retrieved(Batch):
    """A row for each passage of each question."""

    queries: Encoded | None = None
    vectors: Float[Array, "*microbatch question k embed"] | None = None


def marginal_log_likelihood(
    log_priors: Float[Array, "question k"], log_probs: Float[Array, "question k token"], *, by_token: bool
) -> Float[Array, " question"]:
    """Tokens past an answer's end have a log-probability of 0, and so add nothing in either form."""
    if by_token:
        return jax.nn.logsumexp(log_priors[..., None] + log_probs, axis=1).sum(-1)
    return jax.nn.logsumexp(log_priors + log_probs.sum(-1), axis=1)


@dataclasses.dataclass(frozen=True)
class MarginalLoss:
    by_token: bool
    temperature: float

    def __call__(self, model: Decoder, batch: Any, routing: Routing) -> tuple[Array, Metrics]:
        questions, k, _ = batch.vectors.shape
        queries = getattr(model, QUERY_ENCODER).embed(batch.queries[:questions])
        log_priors = jax.nn.log_softmax(jnp.einsum("qe,qke->qk", queries, batch.vectors) / self.temperature)
        # An answer starts at another place under each passage, so it is moved to the front of its row.
        order = jnp.argsort(batch.weights == 0, axis=1)
        log_probs = jnp.take_along_axis(target_log_probs(model, batch, routing)[0], order, axis=1)
        by_passage = log_probs[: questions * k].reshape(questions, k, -1)
        loss = -marginal_log_likelihood(log_priors, by_passage, by_token=self.by_token).mean()
        return loss, {"best_prior": jnp.exp(log_priors.max(-1)).mean()}


class RetrievedBatches:
    """Each step retrieves with the encoder as it then is. Probes would swamp real questions, so only stand in."""

    def __init__(self, streams: Streams, retriever: Retriever, questions: int) -> None:
        stream = streams.written_questions() if streams.data.train else streams.questions()
        self._triples, self._chat = stream.items, streams.chat
        self._retriever, self._questions, self._drawn = retriever, questions, 0

    def draw(self, model: Decoder) -> tuple[list[Batch], dict[str, Any]]:
        retriever, triples = self._retriever, list(self._triples[self._drawn : self._drawn + self._questions])
        self._drawn += self._questions
        assert retriever.encoder
        encoder = dataclasses.replace(retriever.encoder, network=getattr(model, QUERY_ENCODER))
        queries = [retriever.settings.query_prefix + triple.question for triple in triples]
        found, _, vectors = retriever.index.by_vectors(encoder.embed(queries), retriever.k)
        exchanges = [
            (reading_prompt(one.question, retriever.index.units[number]), tuning.taught_answer(one))
            for one, numbers in zip(triples, found.tolist(), strict=True)
            for number in numbers
        ]
        rows = [single_row(tuning.answering(self._chat, *exchange)) for exchange in exchanges]
        opening = tuple(self._chat.opening)
        length = round_up(len(opening) + max(len(row["tokens"]) for row in rows), 128)
        layout = Layout(len(rows), length, model.execution.mesh, len(rows) * length, opening)  # One microbatch.
        batch = layout.assemble(dict(enumerate(rows)))
        more = {"queries": encoder.encode(queries)[None], "vectors": vectors[None]}
        return [Retrieved(**vars(batch), **replicated(more, model.execution.mesh))], {}

    def get_state(self) -> int:
        return self._drawn

    def set_state(self, state: int) -> None:
        self._drawn = state


def joint_stage(
    base: Decoder, streams: Streams, retriever: Retriever, settings: Marginal, *, by_token: bool
) -> tuple[Decoder, Stage]:
    """A model of its own, and the stage that trains it."""
    assert retriever.encoder
    model, generator = tuning.trainable_copy(base, settings.rank, 2 * (settings.rank or 0), streams.seed)
    setattr(model, QUERY_ENCODER, jax.tree.map(jnp.copy, retriever.encoder.network))
    rates = StageSettings(
        steps=settings.steps, learning_rate=settings.learning_rate, router_learning_rate=settings.encoder_learning_rate
    )
    objective = Objective(
        nnx.Any(generator, nnx.PathContains(QUERY_ENCODER)),
        Routing.BASIC,
        MarginalLoss(by_token, settings.temperature),
        make_optimizer(rates, router=QUERY_ENCODER),
    )
    return model, Stage("joint", objective, RetrievedBatches(streams, retriever, settings.questions), settings.steps)
