"""A jitted sampler. Each row has its own place in the cache and its own end, so rows can leave and enter a batch."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from ring_jax.decode.prefill import Prefilled, Prompts, bucket, pad_routes, prefill
from ring_jax.decode.stops import Endings, States
from ring_jax.model.attention import Cache
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import ANY_KNOWLEDGE, NO_ROUTE, Routing
from ring_jax.parallel.hosts import to_numpy
from ring_jax.parallel.sharding import put_rows

_TOKENS_BETWEEN_LOOKS = 4


class Rules(struct.PyTreeNode):
    """What holds for every row."""

    stop_ids: Int[np.ndarray, " stops"]
    hold_after: Int[np.ndarray, " opening"] = dataclasses.field(default_factory=lambda: np.zeros(0, np.int32))
    """A row that opens with these tokens stays with the Knowledge Experts from the last one on."""
    endings: Endings | None = None
    mixture: Float[Array, "batch batch"] | None = None
    """Each row's next token is taken from this weighted sum of all the rows' distributions."""
    seed: np.uint32 = dataclasses.field(default_factory=np.uint32)
    routing: Routing = struct.field(pytree_node=False, default=Routing.LEARNED)
    temperature: float = struct.field(pytree_node=False, default=0.0)

    @classmethod
    def of(cls, stop_ids: Sequence[int], hold_after: Sequence[int] = (), seed: int = 0, **others: Any) -> Self:
        return cls(np.array(stop_ids, np.int32), np.array(hold_after, np.int32), seed=np.uint32(seed), **others)


class Rows(struct.PyTreeNode):
    """What each row is given."""

    prompts: Prompts
    route: Int[Array, "batch slots"]
    """For the prompt and for what follows it. Its length is the cache's."""
    limit: Int[Array, " batch"]
    bonus: Float[Array, "batch vocab"] | None = None
    """Added to the logits. A token loses its bonus once it is written, or the response would loop on it."""
    allowed: Bool[Array, "batch vocab"] | None = None
    address: Float[Array, "batch embed"] | None = None
    """Applies from the prompt's last token on."""


class SamplerState(struct.PyTreeNode):
    rows: Rows
    cache: Cache
    visible: Bool[Array, "batch slots"]
    """The slots that hold a token of this row. Their count is the position of its newest token, which has none yet."""
    output: Int[Array, "batch new"]
    """The tokens so far, the stop token included, and then -1."""
    done: Bool[Array, " batch"]
    matched: States | None
    log_prob: Float[Array, " batch"] | None = None
    """Of the tokens that have been written since it was set. It costs a softmax, so most rows go without."""

    @property
    def written(self) -> Int[Array, " batch"]:
        return jnp.sum(self.output >= 0, axis=1)


@jax.jit
def start(model: Decoder, rows: Rows, rules: Rules) -> SamplerState:
    """Runs the prompts, and writes each row's first token."""
    length = rows.prompts.tokens.shape[1]
    new = rows.route.shape[1] - length
    address = None if rows.address is None else rows.address[:, None] * (jnp.arange(length) == length - 1)[:, None]
    filled = prefill(model, rows.prompts, new, rules.routing, rows.route[:, :length], address)
    return after_prefill(filled, rows, rules, new)


def after_prefill(filled: Prefilled, rows: Rows, rules: Rules, new: int) -> SamplerState:
    """Writes the first of up to `new` tokens for each row."""
    batch = len(rows.limit)
    state = SamplerState(
        rows=rows,
        cache=filled.cache.replace(slot=jnp.full(batch, filled.cache.slot)),
        visible=filled.visible,
        output=jnp.full((batch, new), -1, jnp.int32),
        done=~rows.prompts.valid[:, -1] | (rows.limit <= 0),
        matched=None if rules.endings is None else rules.endings.start(batch),
    )
    return _write(state, rules, filled.logits)


def _write(state: SamplerState, rules: Rules, logits: Float[Array, "batch vocab"]) -> SamplerState:
    """Chooses each row's next token, and decides whether that is its last."""
    rows, written = state.rows, state.written
    vocabulary = jnp.arange(logits.shape[-1])
    logits = logits if rows.bonus is None else logits + rows.bonus
    logits = logits if rows.allowed is None else jnp.where(rows.allowed, logits, -jnp.inf)
    if rules.mixture is not None:
        logits = jnp.log(jnp.dot(rules.mixture, jax.nn.softmax(logits), precision="highest"))
    if rules.temperature:
        key = jax.random.fold_in(jax.random.key(rules.seed), written.max())
        token = jax.random.categorical(key, logits / rules.temperature)
    else:  # `argmax`, in two passes over floats, which a CPU can vectorise.
        places = vocabulary.astype(jnp.float32)
        token = jnp.where(logits == logits.max(-1, keepdims=True), places, places[-1]).min(-1).astype(jnp.int32)

    here = (jnp.arange(state.output.shape[1]) == written[:, None]) & ~state.done[:, None]
    done, matched = state.done | jnp.isin(token, rules.stop_ids) | (written + 1 >= rows.limit), None
    if rules.endings is not None and state.matched is not None:
        matched = rules.endings.step(state.matched, token)
        done |= rules.endings.reached(matched)
    rows = rows if rows.bonus is None else rows.replace(bonus=rows.bonus * (token[:, None] != vocabulary))
    output = jnp.where(here, token[:, None], state.output)
    if state.log_prob is not None:
        chosen = jnp.take_along_axis(logits, token[:, None], axis=1)[:, 0] - jax.nn.logsumexp(logits, axis=-1)
        state = state.replace(log_prob=state.log_prob + jnp.where(state.done, 0, chosen))
    return state.replace(rows=rows, output=output, done=done, matched=matched)


def _step(model: Decoder, state: SamplerState, rules: Rules) -> SamplerState:
    """Runs the model on each row's newest token, and writes the next. A row that is done stays in its slot."""
    rows, slot, hold = state.rows, state.cache.slot, rules.hold_after
    held = jnp.all(state.output[:, : len(hold)] == hold, axis=1) & (len(hold) > 0)
    visible = state.visible | (jnp.arange(state.visible.shape[1]) == slot[:, None])
    hidden, _, cache = model(
        jnp.take_along_axis(state.output, (state.written[:, None] - 1).clip(0), axis=1).clip(0),
        state.visible.sum(1, keepdims=True),
        state.cache.replace(mask=visible[:, None]),
        rules.routing,
        jnp.where(held[:, None], ANY_KNOWLEDGE, jnp.take_along_axis(rows.route, slot[:, None], axis=1)),
        address=None if rows.address is None else rows.address[:, None],
    )
    cache = cache.replace(slot=slot + ~state.done, mask=None)
    return _write(state.replace(cache=cache, visible=visible), rules, model.logits(hidden)[:, 0])


@functools.partial(jax.jit, donate_argnames="state")
def advance(model: Decoder, state: SamplerState, rules: Rules, steps: Int[Array, ""]) -> SamplerState:
    """Up to `steps` more tokens for each row that is not done."""
    return jax.lax.while_loop(
        lambda carry: (carry[0] < steps) & ~carry[1].done.all(),
        lambda carry: (carry[0] + 1, _step(model, carry[1], rules)),
        (0, state),
    )[1]


@functools.partial(jax.jit, donate_argnames="state")
def admit(state: SamplerState, other: SamplerState, where: Bool[Array, " batch"]) -> SamplerState:
    """Some rows are taken from `other`, which has the same shapes. The rest go on as they were."""

    def chosen(old: Array, new: Array) -> Array:  # Only keys and values do not have the batch first.
        return jnp.where(
            where.reshape(-1, 1, 1, 1) if old.ndim == 5 else where.reshape(-1, *[1] * (old.ndim - 1)), new, old
        )

    return jax.tree.map(chosen, state, other)


class Decoding:
    """A batch in progress. Iterating over it gives each row's tokens so far: at once, and then `every` steps later."""

    def __init__(self, model: Decoder, rows: Rows, rules: Rules, every: int | None = None) -> None:
        self._model, self._rules = model.for_decoding(), rules
        self._stepping = model.for_one_row() if len(rows.route) == 1 else self._model
        self._every = np.int32(every or rows.route.shape[1])
        self._state = start(self._model, rows, rules)

    @property
    def done(self) -> Bool[np.ndarray, " batch"]:
        return to_numpy(self._state.done)

    def admit(self, rows: Rows, where: Bool[np.ndarray, " batch"]) -> None:
        """Between steps, starts these rows afresh. `rows` has the shapes of the first ones."""
        self._state = admit(self._state, start(self._model, rows, self._rules), where)

    def __iter__(self) -> Iterator[list[list[int]]]:
        while True:
            yield [row[row >= 0].tolist() for row in to_numpy(self._state.output)]
            if self.done.all():
                return
            self._state = advance(self._stepping, self._state, self._rules, self._every)


def generate(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    rules: Rules,
    *,
    routes: Sequence[Sequence[int]] | None = None,
    bonuses: Sequence[Mapping[int, float]] = (),
    pad_to: int = 0,
    watch: Callable[[list[list[int]]], object] | None = None,
) -> list[list[int]]:
    """Continues the prompts, as one batch. A continuation that stopped ends with its stop token.

    Args:
        routes: for each prompt, the route of each of its tokens and of those that follow. The last entry carries on.
        bonuses: for each prompt, what some tokens gain in their logits, until their first use.
        pad_to: prompts up to this length share one compilation.
        watch: is shown the continuations at once and then every few tokens.
    """
    mesh = model.execution.mesh
    padded = Prompts.pad(prompts, mesh, pad_to)
    batch = len(padded.tokens)
    route = pad_routes(routes or [[NO_ROUTE]] * len(prompts), [*map(len, prompts)], padded, bucket(max_tokens))
    rows = Rows(padded, put_rows(route, mesh), put_rows(np.full(batch, max_tokens, np.int32), mesh))
    if any(bonuses):
        table = np.zeros((batch, model.arch.vocab), np.float32)
        for row, bonus in zip(table, bonuses, strict=False):
            row[list(bonus)] = list(bonus.values())
        rows = rows.replace(bonus=put_rows(table, mesh))
    if rules.mixture is not None:
        rules = rules.replace(
            mixture=put_rows(np.pad(np.asarray(rules.mixture, np.float32), (0, batch - len(prompts))), mesh)
        )
    for outputs in Decoding(model, rows, rules, _TOKENS_BETWEEN_LOOKS if watch else None):
        if watch:
            watch(outputs[: len(prompts)])
    return outputs[: len(prompts)]
