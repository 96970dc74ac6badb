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


def by_name(**parts: optax.GradientTransformation) -> optax.GradientTransformation:
    """Each parameter gets the first of these whose name is in its path, or else the last."""

    def label(path: jax.tree_util.KeyPath, _: object) -> str:
        return next((name for name in parts if name in jax.tree_util.keystr(path)), [*parts][-1])

    return optax.partition(parts, lambda params: jax.tree.map_with_path(label, params))


def with_index(settings: StageSettings, addressing: Addressing) -> optax.GradientTransformation:
    """An address is seldom in a batch, so it keeps no moments, which would be stale by its next turn."""
    steps = max(settings.steps or 0, 1)

    def address_step(count: jax.Array) -> jax.Array:
        falling = jnp.maximum(addressing.learning_rate * (1 - count / steps), 0)
        return -jnp.where(count < steps, falling, addressing.repair_rate)

    def unit_rows(updates: Any, params: Any) -> Any:
        return jax.tree.map(lambda g: g / jnp.linalg.norm(g, axis=-1, keepdims=True).clip(1e-18), updates)

    addresses = optax.chain(optax.stateless(unit_rows), optax.scale_by_schedule(address_step))
    experts = make_optimizer(settings, b1=0.9 if addressing.single_pass else 0.8)
    if addressing.compact:
        addresses, experts = optax.chain(addresses, rounding_from(0)), optax.chain(experts, rounding_from(steps - 1))
    return by_name(addresses=addresses, experts=experts)


def rounding_from(step: int, name: str = "") -> optax.GradientTransformation:
    """From this step on, parameters land on values that bfloat16 can hold, which halves a compressed checkpoint."""

    def update(updates: Any, count: jax.Array, params: Any = None) -> tuple[Any, jax.Array]:
        def rounded(path: jax.tree_util.KeyPath, change: jax.Array, old: jax.Array) -> jax.Array:
            if name not in jax.tree_util.keystr(path):
                return change
            return jnp.where(count >= step, jax.lax.reduce_precision(old + change, 8, 7) - old, change)

        return jax.tree.map_with_path(rounded, updates, params), count + 1

    return optax.GradientTransformation(lambda _: jnp.zeros((), jnp.int32), update)  # type: ignore[arg-type]
