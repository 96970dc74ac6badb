"""A jitted sampler with a KV cache. It serves RL's rollouts and every kind of answer."""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from ring_jax.decode.prefill import Prompts, bucket, pad_routes, prefill
from ring_jax.hosts import to_numpy
from ring_jax.model.attention import Cache
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import ANY_KNOWLEDGE, NO_ROUTE, Routing
from ring_jax.sharding import put_rows

_TOKENS_BETWEEN_LOOKS = 4


class SamplerState(struct.PyTreeNode):
    cache: Cache
    visible: Bool[Array, "batch slots"]
    """The slots that hold a token of this row. Their count is the next token's position."""
    route: Int[Array, "batch slots"]
    logits: Float[Array, "batch vocab"]
    """For the next token."""
    output: Int[Array, "batch new"]
    """The tokens so far, the stop token included, and then -1."""
    done: Bool[Array, " batch"]
    step: Int[Array, ""]
    bonus: Float[Array, "batch vocab"] | None = None
    """Added to the logits. A token loses its bonus once it is written, or the response would loop on it."""
    mixture: Float[Array, "batch batch"] | None = None
    """Each row's next token is taken from this weighted sum of all the rows' distributions."""


@functools.partial(jax.jit, static_argnames="routing")
def start(model: Decoder, prompts: Prompts, route: Array, routing: Routing) -> SamplerState:
    batch, length = prompts.tokens.shape
    new = route.shape[1] - length
    filled = prefill(model, prompts, new, routing, route[:, :length])
    output = jnp.full((batch, new), -1, jnp.int32)
    return SamplerState(filled.cache, filled.visible, route, filled.logits, output, ~prompts.valid[:, -1], jnp.int32(0))


@functools.partial(jax.jit, static_argnames=("routing", "temperature"), donate_argnames="state")
def advance(
    model: Decoder,
    state: SamplerState,
    limit: Array,
    stop_ids: Array,
    hold_after: Array,
    seed: Array,
    routing: Routing,
    temperature: float,
) -> SamplerState:
    """Samples until there are `limit` tokens or every row has stopped."""

    def step(state: SamplerState) -> SamplerState:
        logits = state.logits if state.bonus is None else state.logits + state.bonus
        if state.mixture is not None:
            logits = jnp.log(jnp.dot(state.mixture, jax.nn.softmax(logits), precision="highest"))
        if temperature:
            key = jax.random.fold_in(jax.random.key(seed), state.step)
            token = jax.random.categorical(key, logits / temperature)
        else:
            # `argmax`, in two passes that a CPU can vectorise.
            is_best = logits == logits.max(-1, keepdims=True)
            token = jnp.where(is_best, jnp.arange(logits.shape[-1]), logits.shape[-1] - 1).min(-1)
        output = state.output.at[:, state.step].set(jnp.where(state.done, -1, token))
        held = jnp.all(output[:, : len(hold_after)] == hold_after, axis=1) & (len(hold_after) > 0)
        slot = state.cache.slot
        visible = state.visible.at[:, slot].set(True)
        hidden, _, cache = model(
            token[:, None],
            state.visible.sum(1, keepdims=True),
            state.cache.replace(mask=visible[:, None]),
            routing,
            jnp.where(held, ANY_KNOWLEDGE, state.route[:, slot])[:, None],
        )
        return state.replace(
            cache=cache.replace(slot=slot + 1, mask=None),
            visible=visible,
            logits=model.logits(hidden)[:, 0],
            output=output,
            done=state.done | jnp.isin(token, stop_ids),
            step=state.step + 1,
            bonus=None if state.bonus is None else state.bonus * (token[:, None] != jnp.arange(logits.shape[-1])),
        )

    return jax.lax.while_loop(lambda state: (state.step < limit) & ~state.done.all(), step, state)


def generate(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    stop_ids: Sequence[int],
    *,
    routing: Routing = Routing.LEARNED,
    routes: Sequence[Sequence[int]] | None = None,
    hold_after: Sequence[int] = (),
    bonuses: Sequence[Mapping[int, float]] = (),
    mixture: np.ndarray | None = None,
    temperature: float = 0.0,
    seed: int = 0,
    pad_to: int = 0,
    watch: Callable[[list[list[int]]], bool | None] | None = None,
) -> list[list[int]]:
    """Continues the prompts, as one batch. A continuation that stopped ends with its stop token.

    Args:
        routes: for each prompt, the route of each of its tokens and of those that follow. The last entry carries on.
        hold_after: a continuation that opens with these tokens stays with the Knowledge Experts from the last one on.
        bonuses: for each prompt, what some tokens gain in their logits, until their first use.
        mixture: [prompts, prompts]. Greedy rows that have the same weights write one continuation together.
        pad_to: prompts up to this length share one compilation.
        watch: is shown the continuations at once and then every few tokens, and ends sampling by returning True.
    """
    model, mesh = model.for_decoding(), model.execution.mesh
    padded = Prompts.pad(prompts, mesh, pad_to)
    route = pad_routes(routes or [[NO_ROUTE]] * len(prompts), [*map(len, prompts)], padded, bucket(max_tokens))
    state = start(model, padded, put_rows(route, mesh), routing)
    if any(bonuses):
        table = np.zeros(state.logits.shape, np.float32)
        for row, bonus in zip(table, bonuses, strict=False):
            row[list(bonus)] = list(bonus.values())
        state = state.replace(bonus=put_rows(table, mesh))
    if mixture is not None:
        weights = np.pad(mixture.astype(np.float32), (0, len(state.done) - len(prompts)))
        state = state.replace(mixture=put_rows(weights, mesh))
    looks = range(1, max_tokens, _TOKENS_BETWEEN_LOOKS) if watch else ()
    stops, hold = np.array(stop_ids, np.int32), np.array(hold_after, np.int32)
    for limit in (*looks, max_tokens):
        state = advance(model, state, np.int32(limit), stops, hold, np.uint32(seed), routing, temperature)
        outputs = [row[row >= 0].tolist() for row in to_numpy(state.output)[: len(prompts)]]
        if (watch and watch(outputs)) or to_numpy(state.done).all():
            break
    return outputs
