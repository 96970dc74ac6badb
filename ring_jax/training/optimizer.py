"""AdamW on a cosine schedule, and ways to combine it with other optimisers."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from ring_jax.settings.training import StageSettings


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


def rounding_from(step: int, name: str = "") -> optax.GradientTransformation:
    """From this step on, parameters land on values that bfloat16 can hold, which halves a compressed checkpoint."""

    def update(updates: Any, count: jax.Array, params: Any = None) -> tuple[Any, jax.Array]:
        def rounded(path: jax.tree_util.KeyPath, change: jax.Array, old: jax.Array) -> jax.Array:
            if name not in jax.tree_util.keystr(path):
                return change
            return jnp.where(count >= step, jax.lax.reduce_precision(old + change, 8, 7) - old, change)

        return jax.tree.map_with_path(rounded, updates, params), count + 1

    return optax.GradientTransformation(lambda _: jnp.zeros((), jnp.int32), update)  # type: ignore[arg-type]
