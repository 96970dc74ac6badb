"""DyP-RAG (Tan et al., 2025): a small network writes a passage's adapter, having learned from P-RAG's."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx, struct
from jaxtyping import Array, Float

from ring_jax.comparison.parts import adapters
from ring_jax.comparison.parts.adapters import Factors
from ring_jax.comparison.parts.indexes import passage_text
from ring_jax.comparison.parts.parametric import SEQUENCES, PassageAdapters
from ring_jax.comparison.settings import Translation
from ring_jax.corpus.records import Unit
from ring_jax.data.batch import Batch
from ring_jax.data.chat import Chat
from ring_jax.decode.prefill import lone_row
from ring_jax.model.attention import Packed
from ring_jax.model.decoder import Decoder, causal
from ring_jax.model.experts import Routing
from ring_jax.parallel.sharding import put_rows, replicated
from ring_jax.training.losses import Metrics
from ring_jax.training.step import Objective, Stage

TRANSLATOR = "translator"
"""The attribute under which it rides on the decoder, so that the one loop trains it."""
_SMALL = 1e-3
_AUTHORS: dict[str, Any] = {"width": 32, "epochs": 1, "learning_rate": 1e-5, "mse_weight": 100, "kl_weight": 0.01}
"""For the settings that were left alone."""


class Translator(nnx.Module):
    """A bias-free MLP for each projection and factor. B starts at zero, so an untrained one changes nothing."""

    def __init__(self, model: Decoder, like: Factors, width: int, seed: int) -> None:
        rng, inputs = np.random.default_rng(seed), model.arch.embed + 1

        def param(rows: int, columns: int, size: float) -> nnx.Param:
            values = rng.uniform(-size, size, (rows, columns)) / np.sqrt(rows)
            return nnx.Param(replicated(values.astype(np.float32), model.execution.mesh))

        self.layers, self.rank = model.arch.layers, next(iter(like.values()))[0].shape[-1]
        self.first = nnx.data({name: [param(inputs, width, 1), param(inputs, width, 1)] for name in like})
        self.second = nnx.data(
            {name: [param(width, a[0].size, _SMALL), param(width, b[0].size, 0)] for name, (a, b) in like.items()}
        )

    def __call__(self, state: Float[Array, " embed"]) -> Factors:
        x = jnp.column_stack([jnp.tile(state.astype(jnp.float32), (self.layers, 1)), jnp.arange(self.layers)])

        def both(name: str) -> tuple[Array, Array]:
            a, b = (jax.nn.relu(x @ self.first[name][i][...]) @ self.second[name][i][...] for i in range(2))
            return a.reshape(self.layers, -1, self.rank), b.reshape(self.layers, self.rank, -1)

        return {name: both(name) for name in self.first}


class Solved(struct.PyTreeNode):
    """A linear translator. Like a trained one, it writes no fact of a passage whose adapter it has not learned from."""

    mean_state: Float[Array, " embed"]
    first: Float[Array, "embed width"]
    second: Factors
    """With a leading axis of `width`."""
    mean_adapter: Factors

    @classmethod
    def of(cls, states: Sequence[Array], teachers: Sequence[Factors], width: int | None) -> Self:
        """Least squares, keeping the `width` directions in which the adapters differ most."""
        x, y = np.array(states, np.float64), jax.tree.map(lambda *parts: np.stack(parts), *teachers)
        means = jax.tree.map(lambda part: part.mean(0), y)
        y = jax.tree.map(np.subtract, y, means)
        gram = sum(flat @ flat.T for flat in (part.reshape(len(x), -1) for part in jax.tree.leaves(y)))
        basis = np.linalg.eigh(gram)[1][:, ::-1][:, :width]
        first = np.linalg.pinv(x - x.mean(0), rcond=1e-6) @ basis
        second = jax.tree.map(lambda part: np.tensordot(basis.T, part, 1), y)
        return jax.tree.map(np.float32, cls(x.mean(0), first, second, means))

    @jax.default_matmul_precision("float32")
    def __call__(self, state: Float[Array, " embed"]) -> Factors:
        code = (state - self.mean_state) @ self.first
        return jax.tree.map(lambda mean, second: mean + jnp.tensordot(code, second, 1), self.mean_adapter, self.second)


@jax.jit
def _state_at(model: Decoder, tokens: Array, last: Array) -> Array:
    return model(tokens, *causal(tokens), Routing.BASIC)[0][0, last]


def last_state(model: Decoder, chat: Chat, unit: Unit) -> Array:
    ids, mesh = chat.start + chat.encode(passage_text(unit)), model.execution.mesh
    return _state_at(model, put_rows(lone_row(ids, mesh), mesh), np.int32(len(ids) - 1))


@jax.jit
def translate(network: Translator | Solved, state: Array) -> Factors:
    return network(state)


class Lesson(Batch):
    """One of a passage's training sequences, with the passage's state and its P-RAG adapter."""

    state: Float[Array, "*microbatch embed"] | None = None
    adapter: Factors | None = None


@dataclasses.dataclass(frozen=True)
class TranslationLoss:
    """As in the authors' code, the MSE is summed over matrices and the KL divergence over tokens."""

    mse_weight: float
    kl_weight: float
    scaled: bool
    scale: float
    """P-RAG's."""

    def __call__(self, model: Decoder, batch: Any, routing: Routing) -> tuple[Array, Metrics]:
        def log_probs(factors: Factors, scale: float) -> Array:
            view = Packed(batch.segment_ids, batch.is_context)
            hidden, _, _ = adapters.adapted(model, factors, scale)(batch.tokens, batch.positions, view, routing)
            return jax.nn.log_softmax(model.logits(hidden))

        written = getattr(model, TRANSLATOR)(batch.state)
        ours = log_probs(written, self.scale if self.scaled else 1.0)
        theirs = log_probs(batch.adapter, self.scale)
        language = -jnp.sum(batch.weights * jnp.take_along_axis(ours, batch.targets[..., None], axis=-1)[..., 0])
        kl = jnp.sum((batch.weights > 0) * jnp.sum(jnp.exp(theirs) * (theirs - ours), axis=-1))
        errors = jax.tree.map(lambda x, y: jnp.mean((x - y) ** 2, axis=(1, 2)).sum(), written, batch.adapter)
        mse = jnp.stack(jax.tree.leaves(errors)).sum()
        loss = language + self.mse_weight * mse + self.kl_weight * kl
        return loss, {"language_loss": language, "mse": mse, "kl": kl}


class Lessons:
    def __init__(self, teacher: PassageAdapters, units: Sequence[Unit]) -> None:
        self._teacher, self._units, self._drawn = teacher, units, 0

    def draw(self, model: Decoder) -> tuple[list[Batch], dict[str, Any]]:
        teacher, (turn, index) = self._teacher, divmod(self._drawn, len(self._units))
        self._drawn += 1
        unit = self._units[index]
        [adapter], exchanges = teacher([unit]), teacher.about(unit)["exchanges"]
        more = {"state": last_state(teacher.base.model, teacher.base.chat, unit), "adapter": adapter}
        batch = teacher.batch(*exchanges[(turn + index) % SEQUENCES])
        return [Lesson(**vars(batch), **jax.tree.map(lambda x: x[None], more))], {}

    def get_state(self) -> int:
        return self._drawn

    def set_state(self, state: int) -> None:
        self._drawn = state


def translator_stage(
    teacher: PassageAdapters, units: Sequence[Unit], settings: Translation, seed: int
) -> tuple[Decoder, Stage]:
    """The base model with a new translator, and the stage that trains it on these units."""
    model = jax.tree.map(lambda leaf: leaf, teacher.base.model)
    own = _AUTHORS | {name: value for name, value in vars(settings).items() if value is not None}
    setattr(model, TRANSLATOR, Translator(model, teacher.initial, own["width"], seed))
    loss = TranslationLoss(own["mse_weight"], own["kl_weight"], bool(settings.scaled), teacher.scale)
    objective = Objective(nnx.PathContains(TRANSLATOR), Routing.BASIC, loss, optax.adamw(own["learning_rate"]))
    return model, Stage(TRANSLATOR, objective, Lessons(teacher, units), own["epochs"] * SEQUENCES * len(units))
