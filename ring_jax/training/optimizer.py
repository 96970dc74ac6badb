"""AdamW on a cosine schedule, with a learning rate of its own for the router."""

from typing import Any

import jax
import optax

from ring_jax.training.settings import StageSettings


def make_optimizer(settings: StageSettings, router: str = "router") -> optax.GradientTransformation:
    """Parameters with `router` in their paths get the router's rate."""
    steps = max(settings.steps or 0, 1)
    warmup = int(settings.warmup * steps)
    schedule = optax.warmup_cosine_decay_schedule(1 / (warmup + 1), 1.0, warmup, steps)

    def scale_by_peak_rate(updates: Any, params: Any) -> Any:
        def scale(path: jax.tree_util.KeyPath, update: jax.Array) -> jax.Array:
            rate = settings.router_learning_rate if router in jax.tree_util.keystr(path) else settings.learning_rate
            assert rate is not None
            return update * rate

        return jax.tree.map_with_path(scale, updates)

    return optax.chain(
        optax.clip_by_global_norm(settings.max_gradient_norm),
        optax.adamw(schedule, b2=0.95, weight_decay=settings.weight_decay),
        optax.stateless(scale_by_peak_rate),
    )
