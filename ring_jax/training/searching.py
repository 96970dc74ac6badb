"""SFT for the search: the query follows the embedder's, and tells the right unit's key from those that are like it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from ring_jax.answering.find import KEY_WEIGHT
from ring_jax.corpus.records import Lesson, Unit
from ring_jax.data.chat import Chat
from ring_jax.data.key_table import KeyTable
from ring_jax.data.queries import LONGEST_QUERY, length_of, packed, words_of
from ring_jax.data.searches import Sought
from ring_jax.data.trees import as_one_microbatch
from ring_jax.data.word_table import unit_words
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.model.query_encoder import KEY_SCALE, QueryTokens
from ring_jax.parallel.sharding import batch_shards, everywhere, put_rows, round_up, shaped
from ring_jax.training.embedder import Encoder
from ring_jax.training.losses import Metrics

NEGATIVES = 2048
"""The units that a batch's queries are scored against, however large the corpus."""
_UNIT_WEIGHT, _WORD_WEIGHT, _SAMPLED = 0.1, 0.3, 256


class Keys(struct.PyTreeNode):
    """Some of the corpus's units."""

    rows: Int[Array, "*microbatch unit"]
    started: Float[Array, "*microbatch unit width"]
    """The embedder's."""

    @classmethod
    def of(cls, table: KeyTable, rows: np.ndarray, mesh: Mesh) -> Self:
        """A row past the last is padding."""
        return cls(
            *everywhere((rows.astype(np.int32), table.keys.take(rows, 0, mode="clip") / np.float32(KEY_SCALE)), mesh)
        )

    def now(self, model: Decoder) -> Array:
        assert model.key_shifts is not None
        return self.started + model.key_shifts[...][self.rows]


class Choices(struct.PyTreeNode):
    """For RL: each question's query, and the keys of its candidates."""

    given: QueryTokens
    keys: Keys
    among: Int[Array, "*microbatch question candidate"]

    @classmethod
    def of(cls, lessons: Sequence[Lesson], units: np.ndarray, table: KeyTable, chat: Chat, mesh: Mesh) -> Self:
        words = [words_of(chat, one.question, one.history) for one in lessons]
        length = round_up(max(map(length_of, words)), 64)
        rows = np.pad(np.unique(units), (0, units.size), constant_values=len(table.keys))[: units.size]
        among = everywhere(rows.searchsorted(units).astype(np.int32), mesh)
        return cls(packed(chat, words, len(words), length, mesh)[0], Keys.of(table, rows, mesh), among)

    def scores(self, model: Decoder) -> Float[Array, "question candidate"]:
        vectors = queries_of(model, self.given, len(self.among))[0]
        return KEY_WEIGHT * jnp.einsum("qw,qcw->qc", vectors, self.keys.now(model)[self.among])


class Searches(struct.PyTreeNode):
    given: QueryTokens
    in_unit: Float[Array, "*microbatch row length"]
    """At a word's last token, 1 if the right unit has it and 0 if not. Elsewhere it is -1."""
    taught: Float[Array, "*microbatch query width"]
    """The embedder's vector for what each query means."""
    weights: Float[Array, "*microbatch query"]
    keys: Keys | None = None
    """A primer has no corpus, and so none."""
    right: Int[Array, "*microbatch query"] | None = None
    """Among those keys."""

    @classmethod
    def abstract(cls, queries: int, rows: int, width: int, mesh: Mesh) -> Self:
        shape = 1, round_up(rows, batch_shards(mesh)), LONGEST_QUERY
        tokens, labels = (shaped(shape, dtype, mesh, None, "batch") for dtype in (np.int32, np.float32))
        keys = Keys(shaped((1, NEGATIVES), np.int32, mesh), shaped((1, NEGATIVES, width), np.float32, mesh))
        each = shaped((1, queries, width), np.float32, mesh), shaped((1, queries), np.float32, mesh)
        return cls(QueryTokens(*[tokens] * 4), labels, *each, keys, shaped((1, queries), np.int32, mesh))

    def normalised(self) -> Self:
        return self.replace(weights=self.weights / self.weights.sum().clip(1e-9))

    @property
    def size(self) -> Array:
        return jnp.sum(self.given.owners > 0)


def queries_of(model: Decoder, given: QueryTokens, count: int) -> tuple[Array, Array]:
    assert model.encoder is not None
    return model.encoder(model, model.encoder.blocks(model), given, count)


def search_loss(model: Decoder, batch: Searches, routing: Routing) -> tuple[Array, Metrics]:
    vectors, in_unit = queries_of(model, batch.given, len(batch.taught))
    cosine, labelled = batch.weights @ jnp.sum(vectors * batch.taught, axis=-1), batch.in_unit >= 0
    words = jnp.sum(labelled * optax.sigmoid_binary_cross_entropy(in_unit, batch.in_unit)) / labelled.sum().clip(64)
    loss, metrics = 1 - cosine + _WORD_WEIGHT * words, {"query_cosine": cosine, "word_loss": words}
    if batch.keys is None or batch.right is None:
        return loss, metrics
    # Half of the label goes to the units that the embedder would find, since another unit may answer too.
    scores, right = KEY_WEIGHT * vectors @ batch.keys.now(model).T, jax.nn.one_hot(batch.right, len(batch.keys.rows))
    labels = (right + jax.nn.softmax(KEY_WEIGHT * batch.taught @ batch.keys.started.T)) / 2
    units = batch.weights @ optax.softmax_cross_entropy(scores, labels)
    accuracy = batch.weights @ (scores.argmax(-1) == batch.right)
    return loss + _UNIT_WEIGHT * units, metrics | {"finder_loss": units, "finder_accuracy": accuracy}


@dataclasses.dataclass(eq=False)
class SearchBatches:
    """A batch is drawn by its number alone."""

    sought: Callable[[int], tuple[Sought, Unit]]
    """The search at any place in an endless sequence, with its right unit."""
    size: int
    chat: Chat
    embedder: Encoder
    table: KeyTable | None = None
    drawn: int = 0

    def get_state(self) -> int:
        return self.drawn

    def set_state(self, state: int) -> None:
        self.drawn = state

    def draw(self, model: Decoder) -> tuple[list[Searches], dict[str, Any]]:
        self.drawn += 1
        return [as_one_microbatch(self.batch(self.drawn - 1, model.execution.mesh))], {}

    @functools.cached_property
    def _rows(self) -> int:
        sample = (self.sought(place)[0] for place in range(_SAMPLED))
        mean = np.mean([length_of(words_of(self.chat, x.question, x.earlier, x.reply, x.recalled)) for x in sample])
        return int(np.ceil(1.05 * mean * self.size / LONGEST_QUERY))

    def batch(self, number: int, mesh: Mesh) -> Searches:
        """The longest go in first, and the few that find no room are left out."""
        drawn = map(self.sought, range(number * self.size, (number + 1) * self.size))
        read = ((words_of(self.chat, x.question, x.earlier, x.reply, x.recalled), x, unit) for x, unit in drawn)
        words, sought, units = zip(*sorted(read, key=lambda one: -length_of(one[0])), strict=True)
        given, ends = packed(self.chat, words, self._rows, LONGEST_QUERY, mesh)
        labels = np.full(given.tokens.shape, -1, np.float32)
        for own, places, one, unit in zip(words, ends, sought, units, strict=True):
            if places is not None and not one.is_scrap:
                held = set(unit_words(unit))
                for word, place in zip(own, places, strict=True):
                    if word.terms and word.tokens:
                        labels.flat[place] = not held.isdisjoint(word.terms)
        weights = np.array([places is not None for places in ends], np.float32)
        taught = self.embedder.embed([one.meant for one in sought])
        batch = Searches(given, put_rows(labels, mesh), *everywhere((taught, weights), mesh))
        if self.table is None:
            return batch
        own = np.array([one.unit for one in sought])
        rows = self._negatives(own, taught, np.random.default_rng(number))
        return batch.replace(
            keys=Keys.of(self.table, rows, mesh), right=everywhere(rows.searchsorted(own).astype(np.int32), mesh)
        )

    def _negatives(self, own: np.ndarray, vectors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """In order, with the right units among them: those beside each, those of the cell nearest to it, and others."""
        assert self.table is not None
        count, wanted = len(self.table.keys), max(NEGATIVES, len(own))
        if count <= wanted:
            return np.arange(count)
        hard = [own, (own + 1) % count, (own - 1) % count]
        for vector in vectors:
            near = self.table.near(vector, 1)
            hard.append(near[np.argsort(self.table.keys[near] @ -vector)[: wanted // 2 // len(own)]])
        rows = np.concatenate([*hard, rng.choice(count, wanted, replace=False)])
        return np.sort(rows[np.sort(np.unique(rows, return_index=True)[1])[:wanted]])
