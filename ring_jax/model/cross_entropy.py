"""Log-probabilities of targets, without ever holding the logits of a whole batch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, Int

from ring_jax.model.backends.choice import backend
from ring_jax.model.config import Execution
from ring_jax.model.layers import Hidden
from ring_jax.parallel.sharding import constrain

Head = Float[Array, "vocab embed"]
PerToken = Float[Array, "batch length"]

_CHUNK = 128
_POOLED_CHUNK = 2 * _CHUNK  # A CPU repacks the head for each chunk.


def capped(scores: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(scores / cap) if cap else scores


def logits(
    hidden: Hidden, head: Head, execution: Execution, cap: float | None = None
) -> Float[Array, "batch length vocab"]:
    scores = capped(backend(execution).logits(hidden, head.astype(hidden.dtype)), cap)
    return constrain(scores, execution.mesh, "batch", None, "vocab")


@functools.partial(jax.custom_jvp, nondiff_argnums=(4, 5, 6))
def log_probs(
    hidden: Hidden,
    head: Head,
    targets: Int[Array, "batch length"],
    wanted: Bool[Array, "batch length"],
    temperature: float,
    execution: Execution,
    cap: float | None = None,
) -> PerToken:
    """The float32 log-probability of each wanted target, and 0 elsewhere."""
    return _log_probs(hidden, head, targets, wanted, temperature, execution, cap, with_slope=False)[0]


@functools.partial(log_probs.defjvp, symbolic_zeros=True)
def _log_probs_jvp(
    temperature: float, execution: Execution, cap: float | None, primals: tuple, tangents: tuple
) -> tuple[PerToken, PerToken]:
    """A frozen head lets the gradient be taken while the logits are at hand, so they are not computed again."""
    d_hidden, d_head, *_ = tangents
    hidden, head, targets, wanted = primals
    if not isinstance(d_head, SymbolicZero):
        return jax.jvp(
            lambda hidden, head: _log_probs(
                hidden, head, targets, wanted, temperature, execution, cap, with_slope=False
            )[0],
            (hidden, head),
            (jnp.zeros_like(hidden) if isinstance(d_hidden, SymbolicZero) else d_hidden, d_head),
        )
    values, slope = _log_probs(hidden, head, targets, wanted, temperature, execution, cap, with_slope=True)
    return values, jnp.sum(slope.astype(jnp.float32) * d_hidden, axis=-1)


def margins(
    hidden: Hidden,
    head: Head,
    targets: Int[Array, "batch length"],
    wanted: Bool[Array, "batch length"],
    execution: Execution,
    cap: float | None = None,
) -> PerToken:
    """How far each wanted target's logit is above the highest of the others, and 0 elsewhere."""
    head = _gathered(head, hidden, execution)

    def score(hidden: Hidden, targets: Array) -> Array:
        scores, is_target = logits(hidden, head, execution, cap), targets[..., None] == jnp.arange(len(head))
        return jnp.sum(scores, axis=-1, where=is_target) - jnp.where(is_target, -jnp.inf, scores).max(-1)

    return _in_chunks(score, hidden, targets, wanted, execution)


def _gathered(head: Head, hidden: Hidden, execution: Execution) -> Head:
    """Once, and not for each chunk."""
    return constrain(head.astype(hidden.dtype), execution.mesh, "vocab", None)


def _log_probs(
    hidden: Hidden,
    head: Head,
    targets: Array,
    wanted: Array,
    temperature: float,
    execution: Execution,
    cap: float | None,
    *,
    with_slope: bool,
) -> tuple[PerToken, Any]:
    head = _gathered(head, hidden, execution)

    def score(hidden: Hidden, targets: Array) -> tuple[Array, Array | None]:
        scores = logits(hidden, head, execution, cap) / temperature
        is_target = targets[..., None] == jnp.arange(len(head))  # Unlike a gather, this shards by vocabulary.
        total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
        values = jnp.sum(scores, axis=-1, where=is_target) - total[..., 0]
        if not with_slope:
            return values, None
        slopes = (is_target - jnp.exp(scores - total)) / temperature
        return values, (slopes * (1 - (scores * temperature / cap) ** 2) if cap else slopes).astype(head.dtype) @ head

    def score_by_gathering(hidden: Hidden, targets: Array) -> tuple[Array, Array | None]:
        """The same, in fewer passes over the logits."""
        hidden, own = hidden / temperature, head[targets].astype(jnp.float32)
        scores = logits(hidden, head, execution)
        highest = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
        shares = jnp.exp(scores - highest)
        total = shares.sum(-1, keepdims=True)
        values = (jnp.take_along_axis(scores, targets[..., None], axis=-1) - highest - jnp.log(total))[..., 0]
        if not with_slope:
            return values, None
        expected = jnp.dot(shares.astype(head.dtype), head, preferred_element_type=jnp.float32) / total
        return values, ((own - expected) / temperature).astype(head.dtype)

    return _in_chunks(
        score_by_gathering if backend(execution).gathers_cheaply and not cap else score,
        hidden,
        targets,
        wanted,
        execution,
    )


def _in_chunks(
    score: Callable[[Hidden, Array], Any], hidden: Hidden, targets: Array, wanted: Array, execution: Execution
) -> Any:
    """Wanted positions are moved to the front of each row, so that chunks of prompts and padding are skipped."""
    if not backend(execution).gathers_cheaply:
        return _by_rows(score, _CHUNK, hidden, targets, wanted)
    pooled = (x.reshape(1, -1, *x.shape[2:]) for x in (hidden, targets, wanted))
    results = _by_rows(score, min(_POOLED_CHUNK, targets.size), *pooled)
    return jax.tree.map(lambda x: x.reshape(*targets.shape, *x.shape[2:]), results)


def _by_rows(score: Callable[[Hidden, Array], Any], size: int, hidden: Hidden, targets: Array, wanted: Array) -> Any:
    batch, order = len(targets), jnp.argsort(~wanted, axis=1)
    take = jax.vmap(lambda row, index: row[index])

    def split(x: Array) -> Array:
        return _padded(take(x, order), size).reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1)

    def join(x: Array) -> Array:
        x = take(x.swapaxes(0, 1).reshape(batch, -1, *x.shape[3:]), jnp.argsort(order, axis=1))
        return jnp.where(jnp.expand_dims(wanted, range(2, x.ndim)), x, 0)

    def first(count: int, hidden: Hidden, targets: Array) -> Any:
        if not count:
            return jax.tree.map(jnp.zeros_like, jax.eval_shape(score, hidden, targets))
        return jax.tree.map(lambda x: _padded(x, size), score(hidden[:, :count], targets[:, :count]))

    @functools.partial(jax.checkpoint, prevent_cse=False)  # For a head that trains.
    def chunk(one: tuple[Array, Hidden, Array]) -> Any:
        branches = [functools.partial(first, min(count, size)) for count in range(0, size + _CHUNK, _CHUNK)]
        return jax.lax.switch(one[0][:, ::_CHUNK].any(0).sum(), branches, *one[1:])

    return jax.tree.map(join, jax.lax.map(chunk, (split(wanted), split(hidden), split(targets))))


def _padded(x: Array, multiple: int) -> Array:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % multiple)) + ((0, 0),) * (x.ndim - 2))
