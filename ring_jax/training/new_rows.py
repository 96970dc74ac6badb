"""Fits the router rows of new Knowledge Experts, so that they win their own tokens and no others.

Each side's examples are run through the model that already handles them. A router's inputs then do not depend on the
new rows, and each layer's fit is a logistic regression.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from ring_jax.corpus.questions.probes import make_probe
from ring_jax.corpus.records import Instruction, Unit
from ring_jax.corpus.text.markup import LEAD_IN
from ring_jax.corpus.text.words import terms
from ring_jax.data import examples
from ring_jax.data.batch import Batch, Layout
from ring_jax.data.chat import Chat
from ring_jax.data.examples import Example
from ring_jax.data.packing import fixed_batches
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import ANY_KNOWLEDGE, BASIC, Routing
from ring_jax.model.merging import Rows, relative_rows
from ring_jax.parallel.hosts import to_numpy
from ring_jax.training.losses import target_log_probs

SAMPLED_UNITS = 32
"""Of the new corpus, and of each earlier memory."""
_SHORT_PROBES = 3
_GENERAL_REQUESTS = 64
_SAME_SUBJECT = 0.6
_ITERATIONS, _PENALTY = 100, 1e-5


@dataclasses.dataclass(frozen=True)
class _Seen:
    """What the routers were given, and chose."""

    inputs: Float[np.ndarray, "layer token embed"]
    choice: Int[np.ndarray, "layer token"]

    @classmethod
    def of(cls, model: Decoder, some: Sequence[Example], layout: Layout, *, prompts: bool = True) -> Self:
        parts = []
        for batch in fixed_batches(some, layout):
            real = to_numpy(batch.segment_ids if prompts else batch.weights) > 0
            parts.append([to_numpy(x).swapaxes(0, 1)[:, real] for x in _observe(model, batch)])
        return cls(*(np.concatenate(arrays, axis=1) for arrays in zip(*parts, strict=True)))


@jax.jit
def _observe(model: Decoder, batch: Batch) -> tuple[Array, Array]:
    routed = jax.lax.map(lambda one: target_log_probs(model, one, Routing.LEARNED)[1], batch)
    return routed.inputs, routed.choice


def fit_rows(
    earlier: Decoder,
    new: Decoder,
    earlier_units: Sequence[Unit],
    new_units: Sequence[Unit],
    general: Sequence[Instruction],
    *,
    chat: Chat,
    layout: Layout,
    opening_tokens: int,
) -> tuple[Rows, float]:
    """Relative rows for `new`'s experts beside `earlier`'s, and the share of their examples' choices that they keep."""
    rng, vocabularies = np.random.default_rng(0), [set(terms(unit.content)) for unit in new_units]

    def is_superseded(unit: Unit) -> bool:
        words = set(terms(unit.content))
        return any(len(words & other) >= _SAME_SUBJECT * len(words) for other in vocabularies)

    def searches(units: Sequence[Unit]) -> list[Example]:
        lengths = (None, *[opening_tokens] * _SHORT_PROBES)
        made = (examples.search_example(chat, make_probe(unit, 0, rng), unit, 1, n) for unit in units for n in lengths)
        return [examples.hold_route(example, len(chat.encode(LEAD_IN)), ANY_KNOWLEDGE) for example in made]

    kept = searches([unit for unit in earlier_units if not is_superseded(unit)])
    kept += [examples.general_example(chat, request) for request in general[:_GENERAL_REQUESTS]]
    # Questions open alike, whatever their corpus, so the new rows lay no claim to them.
    sides = [_Seen.of(new, searches(new_units), layout, prompts=False)]
    sides += [_Seen.of(earlier, kept, layout)] if kept else []

    rows, right = [], []
    for layer, (rivals, start) in enumerate(zip(relative_rows(earlier), relative_rows(new), strict=True)):
        inputs = np.concatenate([side.inputs[layer] for side in sides]).astype(np.float32)
        choice = np.concatenate([side.choice[layer] for side in sides])
        is_new = (np.arange(len(choice)) < sides[0].choice.shape[1]) & (choice != BASIC)
        logits = np.pad(inputs @ rivals.T, ((0, 0), (1, 0)))
        # A new token must beat every rival. Any other must stay below the expert that it chose.
        bar = np.where(is_new, logits.max(1), logits[np.arange(len(choice)), choice * ~is_new])
        fitted, share = _fit(inputs, bar, choice * is_new, start)
        rows.append(np.asarray(fitted))
        right.append(float(share))
    return np.stack(rows), float(np.mean(right))


@jax.jit
@jax.default_matmul_precision("highest")
def _fit(inputs: Array, bar: Array, labels: Array, start: Array) -> tuple[Array, Array]:
    """Label 0 means that no new row should reach the bar. Whitening lets L-BFGS converge in a few dozen steps."""
    moments = inputs.T @ inputs / len(inputs)
    scales, basis = jnp.linalg.eigh(moments)
    whitener = basis * jax.lax.rsqrt(scales.clip(0) + 1e-3 * scales.mean())
    white, offset = inputs @ whitener, inputs @ start.T

    def logits(change: Array) -> Array:
        return jnp.concatenate([bar[:, None], offset + white @ change], axis=1)

    def loss(change: Array) -> Array:
        fit = optax.softmax_cross_entropy_with_integer_labels(logits(change), labels).mean()
        return fit + _PENALTY * jnp.sum(change**2)

    solver, value_and_grad = optax.lbfgs(), optax.value_and_grad_from_state(loss)

    def step(_: int, carry: tuple) -> tuple:
        change, state = carry
        value, grad = value_and_grad(change, state=state)
        update, state = solver.update(grad, state, change, value=value, grad=grad, value_fn=loss)
        return jnp.where(jnp.isfinite(update).all(), change + update, change), state

    zeros = jnp.zeros_like(start.T)
    change, _ = jax.lax.fori_loop(0, _ITERATIONS, step, (zeros, solver.init(zeros)))
    return start + (whitener @ change).T, jnp.mean(logits(change).argmax(1) == labels)
