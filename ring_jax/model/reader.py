"""The reader: a small head that turns the base model's attention into a quotation and a verdict.

A pretrained model that is about to answer a question already looks at the answer, even where it would go on to write
something else. The head learns which of its attention heads to believe.
"""

import enum
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from ring_jax.model.config import Architecture
from ring_jax.platform.sharding import sharding

WIDTH = 64
NEVER = -1e9
_TAPS, _DILATIONS, _LENGTHS = 5, (1, 2), 12
_DROPOUT = 0.3
_LIKELY_SPANS, _DOUBT = 96, 1.5
_QUICK = 10.0
"""The few weights of the scalar features are scaled up, so that they learn faster at the one rate."""


class Kind(enum.IntEnum):
    """What a passage is to a request."""

    ANSWERS = 0
    LACKS = 1
    """It is on the request's subject, and does not give what is asked for."""
    UNRELATED = 2
    NEEDLESS = 3
    """The request needs no documents."""


class Sight(struct.PyTreeNode):
    """What one pass of the base model shows of a passage that a question follows. Padding is zeros.

    Until it is in a batch, its arrays are NumPy's.
    """

    looks: Float[Array, "*pair token look"]
    """Each head's log-attention to the token, less its mean over the passage: from the question, and from its end."""
    states: Float[Array, "*pair token embed"]
    next_up: Float[Array, "*pair token"]
    """The log-probability that the base model's own answer starts with the token."""
    real: Bool[Array, "*pair token"]
    opens: Bool[Array, "*pair token"]
    closes: Bool[Array, "*pair token"]
    """Whether a quotation may start, and end, with the token."""
    words: Bool[Array, "*pair token"]
    """Whether the token starts a word."""
    query: Float[Array, "*pair embed"]
    gain: Float[Array, "*pair"]
    """By how many nats the passage makes the question likelier."""


class Finding(struct.PyTreeNode):
    """What the finder says of a passage."""

    score: Float[Array, "*pair"]
    share: Float[Array, "*pair"]
    """Its score, over the whole weight of the question's words."""
    opens: Bool[Array, "*pair"]
    """It is the first unit of its document."""


class Opinion(struct.PyTreeNode):
    spans: Float[Array, "*pair first last"]
    kinds: Float[Array, "*pair kind"]
    """Both are log-probabilities."""
    merit: Float[Array, "*pair"]
    """For the pick: the finder's score, the gain, an opening's bonus, and what RL has learned to add."""


class Reader(nnx.Module):
    """It starts as shapes, and is small enough for every device to hold whole."""

    def __init__(self, arch: Architecture, mesh: Mesh) -> None:
        def param(*shape: int) -> nnx.Param:
            return nnx.Param(
                jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding(mesh, shape, (None,) * len(shape)))
            )

        self.of_looks = param(2 * arch.layers * arch.heads + 1, WIDTH)
        self.of_states, self.of_query = param(arch.embed, WIDTH), param(arch.embed, 2 * WIDTH)
        self.taps = param(len(_DILATIONS), _TAPS * WIDTH, WIDTH)
        self.to_edges, self.by_length = param(WIDTH, 3), param(_LENGTHS)
        self.to_subject, self.to_merit = param(3), param(6)
        self.judge_in, self.judge_out = param(2 * WIDTH + 2, WIDTH), param(WIDTH, 2)

    def started(self, seed: int) -> Self:
        """With random matrices, and vectors of zeros. So it begins with the pick that needs no training."""
        rng = np.random.default_rng(seed)

        def start(like: jax.ShapeDtypeStruct) -> Array:
            shape = like.shape
            values = np.zeros(shape) if len(shape) == 1 else rng.normal(0, 0.5 * shape[-2] ** -0.5, shape)
            return jax.make_array_from_callback(like.shape, like.sharding, values.astype(like.dtype).__getitem__)

        return jax.tree.map(start, self)

    def by_name(self) -> dict[str, nnx.Param]:
        return {name: value for name, value in vars(self).items() if isinstance(value, nnx.Param)}

    def __call__(self, sight: Sight, found: Finding, opening_bonus: Array | float, key: Array | None = None) -> Opinion:
        """A `key` turns dropout on."""
        keys = iter(() if key is None else jax.random.split(key, 4))

        def dropped(x: Array, shared: bool = False) -> Array:
            y = jnp.asarray(x, jnp.float32)
            if key is None:
                return y
            shape = (*y.shape[:-2], 1, y.shape[-1]) if shared else y.shape  # One mask for a passage costs far less.
            return y * jax.random.bernoulli(next(keys), 1 - _DROPOUT, shape) / (1 - _DROPOUT)

        gate, asked = jnp.split(dropped(sight.query) @ self.of_query[...], 2, axis=-1)
        z = dropped(sight.looks, True) @ self.of_looks[:-1] + (sight.next_up[..., None] / 3 + 3) * self.of_looks[-1]
        z = jax.nn.gelu(z + (dropped(sight.states, True) @ self.of_states[...]) * (0.5 + gate[..., None, :]))
        for taps, dilation in zip(self.taps[...], _DILATIONS, strict=True):
            z += jax.nn.gelu(_around(z * sight.real[..., None], dilation) @ taps)
        first, last, inside = jnp.unstack(dropped(z, True) @ self.to_edges[...], axis=-1)

        at, within = jnp.arange(z.shape[-2]), jnp.cumsum(inside / 4, axis=-1)
        length = at - at[:, None]
        bias = _QUICK * self.by_length[...][jnp.minimum(2 * jnp.log2(1.5 + length.clip(0)), _LENGTHS - 1).astype(int)]
        scores = (first - within + inside / 4)[..., None] + (last + within)[..., None, :] + bias
        scores = jnp.where(sight.opens[..., None] & sight.closes[..., None, :] & (length >= 0), scores, NEVER)
        spans = jax.nn.log_softmax(scores, axis=(-2, -1))

        # Two numbers judge the subject. Richer signs, such as the question's likelihood, fail on keywords and typos.
        ones = jnp.ones_like(sight.gain)
        on_subject = _QUICK * jnp.stack([sight.gain / 10 - 1, 5 * found.share - 1.5, ones], -1) @ self.to_subject[...]
        best, starts = jax.lax.stop_gradient((spans.max((-2, -1)), jnp.exp(spans).sum(-1)))
        hidden = jnp.concatenate([jnp.einsum("...t,...tw->...w", starts, z), asked, jnp.stack([best, ones], -1)], -1)
        gives, needless = jnp.unstack(jax.nn.gelu(hidden @ self.judge_in[...]) @ self.judge_out[...], axis=-1)
        on, off, log = jax.nn.log_sigmoid(on_subject), jax.nn.log_sigmoid(-on_subject), jax.nn.log_sigmoid
        kinds = jnp.stack([on + log(gives), on + log(-gives), off + log(-needless), off + log(needless)], axis=-1)
        signs = jnp.stack([found.score / 3, sight.gain / 3, found.opens, on, log(gives), best], axis=-1)
        learned = _QUICK**2 * jax.lax.stop_gradient(signs) @ self.to_merit[...]
        return Opinion(spans, kinds, found.score + sight.gain + opening_bonus * found.opens + learned)


def _around(z: Float[Array, "*pair token width"], dilation: int) -> Float[Array, "*pair token window"]:
    reach, tokens = dilation * (_TAPS // 2), z.shape[-2]
    padded = jnp.pad(z, [(0, 0)] * (z.ndim - 2) + [(reach, reach), (0, 0)])
    return jnp.concatenate([padded[..., i * dilation : i * dilation + tokens, :] for i in range(_TAPS)], axis=-1)


def overlap(
    words: Bool[Array, " token"], spans: Int[Array, "*some 2"], others: Int[Array, "other 2"]
) -> tuple[Array, Array]:
    """For each span and each other one, the F1 between their words, and whether it holds the other whole."""
    before = jnp.concatenate([jnp.zeros(1), jnp.cumsum(words)])
    (start, end), (other_start, other_end) = ((before[x[..., 0]], before[x[..., 1] + 1]) for x in (spans, others))
    start, end = start[..., None], end[..., None]
    shared = (jnp.minimum(end, other_end) - jnp.maximum(start, other_start)).clip(0)
    return 2 * shared / (end - start + other_end - other_start).clip(1), (start <= other_start) & (end >= other_end)


def best_span(spans: Float[Array, "first last"], words: Bool[Array, " token"], coverage: Array) -> Int[Array, " 2"]:
    """The likely span with the best expected F1, plus `coverage` times its chance of holding the answer."""
    log_probs, flat = jax.lax.top_k(spans.ravel(), _LIKELY_SPANS)
    likely = jnp.stack(jnp.divmod(flat, len(spans)), axis=-1)
    f1, holds = overlap(words, likely, likely)
    worth = (f1 + coverage * holds) @ jax.nn.softmax(log_probs / _DOUBT)  # Trained on few lessons, it is too sure.
    return likely[jnp.argmax(jnp.where(log_probs > NEVER / 2, worth, -1))]
