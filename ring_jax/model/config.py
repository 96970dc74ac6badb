"""What a model is (`Architecture`) and how it is computed (`Execution`)."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from ring_jax.errors import RingError, require
from ring_jax.model.families import FAMILIES, Config, Family, family_of
from ring_jax.model.rope import Rope
from ring_jax.parallel.sharding import device_of
from ring_jax.settings.hardware import Kernels

SUPPORTED = tuple(FAMILIES)
Activation = Callable[[jax.Array], jax.Array]
ACTIVATIONS: dict[str, Activation] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_ATTENTION = {_LOCAL, _GLOBAL, "attention"}


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The base model's shape."""

    vocab: int
    embed: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    rope: Rope
    tied_head: bool
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool
    activation: str = "silu"
    qk_norm_spans_heads: bool = False
    value_norm: bool = False
    pre_norms: bool = True
    post_norms: bool = False
    layer_scales: bool = False
    norms_add_one: bool = False
    embedding_scale: float = 1.0
    query_scale: float = 1.0
    """Besides the usual division by the root of `head_dim`."""
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    stored_heads: tuple[tuple[int, int], ...] = ()
    """If the checkpoint's layers differ, each one's width of a head and number of key heads. See `even_heads.py`."""
    keys_are_values: bool = False
    """In the layers with no window, the checkpoint has one matrix for both."""
    window: int | None = None
    """In a local layer, a token sees only those that are fewer than this many positions away."""
    local_layers: tuple[int, ...] = ()
    local_rope: Rope | None = None
    """In place of `rope`, in the local layers."""
    unrotated_layers: tuple[int, ...] = ()

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Reads a Hugging Face `config.json`, and refuses whatever this decoder would get wrong."""
        family = family_of(config)
        config = family.completed(config)
        try:
            _refuse_unsupported(family, config)
            return cls._read(family, config)
        except KeyError as error:
            raise RingError(f"The base model's config.json has no {error}. Is the file complete?") from None

    @classmethod
    def _read(cls, family: Family, config: Config) -> Self:
        embed, heads, layers = config["hidden_size"], config["num_attention_heads"], range(config["num_hidden_layers"])
        head_dim = config.get("head_dim") or family.defaults.get("head_dim") or embed // heads
        qkv_bias, output_bias = family.biases or (config["attention_bias"],) * 2
        window, kinds = config.get("sliding_window") if family.has_window(config) else None, config.get("layer_types")
        local = tuple(n for n in layers if window and (kinds[n] == _LOCAL if kinds else family.is_local(config, n)))
        rope, local_rope = _ropes(family, config)
        kv_heads, stored = config.get("num_key_value_heads") or heads, tuple[tuple[int, int], ...]()
        if family.global_heads and local_rope:
            stored = tuple((head_dim, kv_heads) if n in local else family.global_heads(config) for n in layers)
            widest, kv_heads = (math.lcm(*sizes) for sizes in zip(*stored, strict=True))
            rope = dataclasses.replace(rope, repeats=widest // family.global_heads(config)[0])
            local_rope, head_dim = dataclasses.replace(local_rope, repeats=widest // head_dim), widest
        require(
            rope.kind != "longrope" or len(rope.short_factors) == len(rope.long_factors) == rope.width(head_dim) // 2,
            f"The base model's config.json needs {rope.width(head_dim) // 2} of each of short_factor and long_factor.",
        )
        return cls(
            vocab=config["vocab_size"],
            embed=embed,
            mlp=config[family.mlp_key],
            layers=len(layers),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            norm_epsilon=config["rms_norm_eps"],
            rope=rope,
            tied_head=config["tie_word_embeddings"],
            qkv_bias=qkv_bias,
            output_bias=output_bias,
            qk_norm=family.qk_norm,
            activation=config[family.activation_key],
            qk_norm_spans_heads=family.qk_norm_spans_heads,
            value_norm=family.value_norm,
            pre_norms=family.pre_norms,
            post_norms=family.post_norms,
            layer_scales=family.layer_scales,
            norms_add_one=family.norms_add_one,
            embedding_scale=family.embedding_scale(config),
            query_scale=head_dim**0.5 * family.score_scale(config) if family.score_scale else 1.0,
            residual_scale=family.residual_scale(config),
            logit_scale=family.logit_scale(config),
            logit_cap=config.get("final_logit_softcapping"),
            stored_heads=stored,
            keys_are_values=bool(stored and config["attention_k_eq_v"]),
            window=window if local else None,
            local_layers=local,
            local_rope=local_rope if local else None,
            unrotated_layers=tuple(n for n in layers if not family.rotates(config, n)),
        )


def _refuse_unsupported(family: Family, config: Config) -> None:
    activation, kinds = config[family.activation_key], {*(config.get("layer_types") or ())} - _ATTENTION
    unsupported = {
        f"the activation {activation}": activation not in ACTIVATIONS,
        f"layers of {', '.join(sorted(kinds))}": kinds,
        "MLP biases": config.get("mlp_bias"),
        "soft-capped attention": config.get("attn_logit_softcapping"),
        "bidirectional attention": config.get("use_bidirectional_attention") in (True, "all"),
    } | {feature: config.get(key) for key, feature in family.unsupported.items()}
    for feature, present in unsupported.items():
        advice = f"Use {family.nearest or 'one without'}."
        require(not present, f"This {family.name} checkpoint uses {feature}, which is not supported. {advice}")
    require(
        not config.get("quantization_config"),
        f"This {family.name} checkpoint has quantised weights, which are not supported. Use its bfloat16 version.",
    )
    for key in ("layer_types", "no_rope_layers"):
        require(
            not config.get(key) or len(config[key]) >= config["num_hidden_layers"],
            f"The base model's config.json has more layers than {key}. Give one for each layer.",
        )


def _ropes(family: Family, config: Config) -> tuple[Rope, Rope | None]:
    """The model's, and its local layers' if they have their own."""
    if not family.local_theta:
        return Rope.from_config(config, family.rope_aliases, family.partial_rotary), None
    by_kind = config.get("rope_parameters") or {}
    local = {"rope_parameters": by_kind.get(_LOCAL), "rope_scaling": None, "rope_theta": family.local_theta(config)}
    return Rope.from_config({**config, "rope_parameters": by_kind.get(_GLOBAL)}), Rope.from_config({**config, **local})


@dataclasses.dataclass(frozen=True)
class Execution:
    """Choices that depend on the hardware, and that a resumed run may change."""

    mesh: Mesh
    dtype: DTypeLike = jnp.float32
    attention: Kernels = "xla"
    remat: bool = False
    steady: bool = False
    """Answering keeps to a few shapes, which a server compiles ahead, and no question shares a row with another."""
    kept: dict[Any, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    """What the backend keeps between calls, for the models that were loaded with this execution."""

    @property
    def interprets(self) -> bool:
        return self.attention.startswith("interpret")

    @property
    def kernels(self) -> Literal["tpu", "gpu"] | None:
        """Whose Pallas kernels it uses."""
        if self.attention == "xla":
            return None
        on_gpu = self.attention == "pallas" and device_of(self.mesh).platform == "gpu"
        return "gpu" if on_gpu or self.attention == "interpret_gpu" else "tpu"
