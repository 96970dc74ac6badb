"""Rotary position embeddings, with the scalings that Llama and Qwen checkpoints use."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ring_jax.errors import require

Rotation = tuple[Float[Array, "batch length 1 half"], Float[Array, "batch length 1 half"]]


@dataclasses.dataclass(frozen=True)
class Rope:
    theta: float = 10_000.0
    kind: str = "default"
    factor: float = 1.0
    original_length: int = 0
    slow_turns: float = 1.0  # A frequency with fewer turns than this in the original length is fully scaled,
    fast_turns: float = 32.0  # and one with more turns than this is left alone.
    truncate: bool = True
    magnitude: float = 1.0

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Reads both schemas: `rope_theta` with `rope_scaling`, and `rope_parameters`."""
        merged = {**(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
        given = {key: value for key, value in merged.items() if value is not None}
        kind = given.get("type", given.get("rope_type", "default"))
        require(
            kind in ("default", "linear", "llama3", "yarn") and "mscale" not in given,
            f"The RoPE scaling {given} is not supported. The supported types are linear, llama3 and yarn.",
        )
        factor = given.get("factor", 1.0)
        return cls(
            theta=given.get("rope_theta", config.get("rope_theta", cls.theta)),
            kind=kind,
            factor=factor,
            original_length=given.get("original_max_position_embeddings", config.get("max_position_embeddings", 0)),
            slow_turns=given.get("low_freq_factor", given.get("beta_slow", cls.slow_turns)),
            fast_turns=given.get("high_freq_factor", given.get("beta_fast", cls.fast_turns)),
            truncate=given.get("truncate", True),
            magnitude=given.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1))) if kind == "yarn" else 1.0,
        )

    def frequencies(self, dim: int) -> Float[np.ndarray, " half"]:
        plain = self.theta ** -(np.arange(0, dim, 2) / dim)
        scaled_share = np.ones_like(plain)
        if self.kind == "llama3":  # A ramp in the number of turns.
            turns = self.original_length * plain / (2 * math.pi)
            scaled_share = np.interp(turns, (self.slow_turns, self.fast_turns), (1, 0))
        elif self.kind == "yarn":  # A ramp in the index of the frequency.
            low, high = (
                dim * math.log(self.original_length / (2 * math.pi * turns)) / (2 * math.log(self.theta))
                for turns in (self.fast_turns, self.slow_turns)
            )
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            scaled_share = np.interp(np.arange(dim // 2), (max(low, 0), min(high, dim - 1)), (0, 1))
        return (plain * (1 - scaled_share + scaled_share / self.factor)).astype(np.float32)

    def rotation(self, positions: Int[Array, "batch length"], dim: int) -> Rotation:
        angles = positions[..., None, None].astype(jnp.float32) * self.frequencies(dim)
        return jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude


def rotate(x: Float[Array, "batch length heads dim"], rotation: Rotation) -> Float[Array, "batch length heads dim"]:
    cos, sin = rotation
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
