"""AdamW on a cosine schedule for the experts and routers, and plain steps for the rows of an index."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from ring_jax.training.settings import Addressing, StageSettings


def _schedule(settings: StageSettings) -> optax.Schedule:
    """From near 0 up to 1, and down to 0, where it stays."""
    steps = max(settings.steps or 0, 1)
    warmup = int(settings.warmup * steps)
    return optax.warmup_cosine_decay_schedule(1 / (warmup + 1), 1.0, warmup, steps)


def make_optimizer(settings: StageSettings, router: str = "router", b1: float = 0.9) -> optax.GradientTransformation:
    """Parameters with `router` in their paths get the router's rate."""

    def scale_by_peak_rate(updates: Any, params: Any) -> Any:
        def scale(path: jax.tree_util.KeyPath, update: jax.Array) -> jax.Array:
            rate = settings.router_learning_rate if router in jax.tree_util.keystr(path) else settings.learning_rate
            assert rate is not None
            return update * rate

        return jax.tree.map_with_path(scale, updates)

    return optax.chain(
        optax.clip_by_global_norm(settings.max_gradient_norm),
        optax.adamw(_schedule(settings), b1=b1, b2=0.95, weight_decay=settings.weight_decay),
        optax.stateless(scale_by_peak_rate),
    )


def with_index(
    settings: StageSettings, addressing: Addressing, of_rest: StageSettings | None = None
) -> optax.GradientTransformation:
    """A row of the index is seldom in a batch, so it keeps no moments, which would be stale by its next turn.

    AdamW trains the rest, under `of_rest` if that is given.
    """
    steps = max(settings.steps or 0, 1)

    def address_step(count: jax.Array) -> jax.Array:
        falling = jnp.maximum(addressing.learning_rate * (1 - count / steps), 0)
        return -jnp.where(count < steps, falling, addressing.repair_rate)

    def unit_rows(updates: Any, params: Any) -> Any:
        return jax.tree.map(lambda g: g / jnp.linalg.norm(g, axis=-1, keepdims=True).clip(1e-18), updates)

    def label(path: jax.tree_util.KeyPath, _: object) -> str:
        return next((name for name in ("addresses", "finder") if name in jax.tree_util.keystr(path)), "experts")

    parts = {
        "experts": make_optimizer(of_rest or settings, b1=0.9 if addressing.single_pass or of_rest else 0.8),
        "addresses": optax.chain(optax.stateless(unit_rows), optax.scale_by_schedule(address_step)),
        "finder": optax.sgd(optax.linear_schedule(addressing.finder_rate * addressing.questions, 0, steps)),
    }
    optimizer = optax.partition(parts, lambda params: jax.tree.map_with_path(label, params))
    return optax.chain(optimizer, _rounding_from(steps - 1)) if addressing.compact else optimizer


def _rounding_from(step: int) -> optax.GradientTransformation:
    """From this step on, parameters land on values that bfloat16 can hold, which halves a compressed checkpoint."""

    def update(updates: Any, count: jax.Array, params: Any = None) -> tuple[Any, jax.Array]:
        def rounded(change: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(count >= step, jax.lax.reduce_precision(old + change, 8, 7) - old, change)

        return jax.tree.map(rounded, updates, params), count + 1

    return optax.GradientTransformation(lambda _: jnp.zeros((), jnp.int32), update)  # type: ignore[arg-type]
