"""Rotary position embeddings, with the scalings that checkpoints use."""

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
    share: float = 1.0
    """Of a head's width. The rest is not rotated."""
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    """LongRoPE divides each frequency by one of these: by a long one in a text beyond the original length."""
    turning: float = 1.0
    """The share of the frequencies, from the fastest, that turn at all."""
    repeats: int = 1
    """How often each half of a head is repeated. See `even_heads.py`."""
    query_growth: float = 0.0
    """Beyond the original length, queries grow by this for each e-fold of their position."""

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], aliases: Mapping[str, str] | None = None, partial: bool = False
    ) -> Self:
        """Reads both schemas: `rope_theta` with `rope_scaling`, and `rope_parameters`."""
        merged = {**(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
        given = {key: value for key, value in merged.items() if value is not None}
        kind = given.get("type", given.get("rope_type", "default"))
        kind = (aliases or {}).get(kind, kind)
        require(
            kind in ("default", "linear", "llama3", "yarn", "longrope", "proportional"),
            f"The RoPE scaling {given} is not supported. Use linear, llama3, yarn, longrope or proportional.",
        )
        share = given.get("partial_rotary_factor", config.get("partial_rotary_factor") or 1.0) if partial else 1.0
        factor, longest = given.get("factor", 1.0), config.get("max_position_embeddings", 0)
        original, magnitude = given.get("original_max_position_embeddings", longest), 1.0
        if kind == "yarn":
            both = given.get("mscale") or 0, given.get("mscale_all_dim") or 0
            over, under = (1 + 0.1 * x * math.log(max(factor, 1)) for x in (both if all(both) else (1, 0)))
            magnitude = given.get("attention_factor", over / under)
        elif kind == "longrope":
            original = config.get("original_max_position_embeddings") or original or config["max_position_embeddings"]
            stretch = max(given.get("factor", longest / original), 1)
            magnitude = given.get("attention_factor", math.sqrt(1 + math.log(stretch, original)))
        return cls(
            theta=given.get("rope_theta", config.get("rope_theta", cls.theta)),
            kind=kind,
            factor=factor,
            original_length=original,
            slow_turns=given.get("low_freq_factor", given.get("beta_slow", cls.slow_turns)),
            fast_turns=given.get("high_freq_factor", given.get("beta_fast", cls.fast_turns)),
            truncate=given.get("truncate", True),
            magnitude=magnitude,
            share=share,
            short_factors=tuple(given.get("short_factor", ())),
            long_factors=tuple(given.get("long_factor", ())),
            turning=given.get("partial_rotary_factor", 1.0) if kind == "proportional" else 1.0,
            query_growth=given.get("llama_4_scaling_beta", 0.0),
        )

    def width(self, head_dim: int) -> int:
        return int(head_dim * self.share) // self.repeats

    def frequencies(self, dim: int, long: bool = False) -> Float[np.ndarray, " half"]:
        plain = self.theta ** -(np.arange(0, dim, 2) / dim)
        plain[int(self.turning * dim // 2) :] = 0
        if self.kind == "longrope":
            return (plain / (self.long_factors if long else self.short_factors)).astype(np.float32)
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

    def rotation(self, positions: Int[Array, "batch length"], head_dim: int, length: int | None = None) -> Rotation:
        """`length` is how long a row's text can get. By default it ends at the row's greatest position."""
        frequencies: Any = np.tile(self.frequencies(self.width(head_dim)), self.repeats)
        if self.kind == "longrope":
            lengths = positions.max(1)[:, None, None, None] + 1 if length is None else length
            long = self.frequencies(self.width(head_dim), long=True)
            frequencies = jnp.where(lengths > self.original_length, long, frequencies)
        angles = positions[..., None, None].astype(jnp.float32) * frequencies
        return jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude

    def query_scales(self, positions: Int[Array, "batch length"]) -> Float[Array, "batch length 1 1"] | None:
        if not self.query_growth:
            return None
        return 1 + self.query_growth * jnp.log1p(positions[..., None, None].clip(0) // self.original_length)


def rotate(x: Float[Array, "batch length heads dim"], rotation: Rotation) -> Float[Array, "batch length heads dim"]:
    cos, sin = rotation
    first, second, *rest = jnp.split(x, [end for end in (cos.shape[-1], 2 * cos.shape[-1]) if end < x.shape[-1]], -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], axis=-1).astype(x.dtype)
