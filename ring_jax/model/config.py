"""What a model is (`Architecture`, `Experts`) and how it is computed (`Execution`)."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from ring_jax.errors import RingError, require
from ring_jax.model.rope import Rope
from ring_jax.platform.sharding import device_of

SUPPORTED = ("llama", "qwen2", "qwen3")
SINGLE_PASS_LAYER_SHARE = 1 / 3
Kernels = Literal["xla", "pallas", "interpret", "interpret_gpu"]
"""None, those of the devices at hand, or a TPU's or a GPU's in Pallas's interpreter."""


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

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Reads a Hugging Face `config.json`, and refuses whatever this decoder would get wrong."""
        family = config.get("model_type")
        name = ", ".join(config.get("architectures") or [str(family)])
        require(
            family in SUPPORTED,
            f"The architecture {name} (model_type {family!r}) is not supported. Use a Llama, Qwen2 or Qwen3 model.",
        )
        unsupported = {
            f"the activation {config.get('hidden_act')}": config.get("hidden_act", "silu") != "silu",
            "MLP biases": config.get("mlp_bias"),
            "sliding-window attention": config.get("use_sliding_window"),
            "quantised weights": config.get("quantization_config"),
        }
        for feature, present in unsupported.items():
            require(not present, f"This {name} checkpoint uses {feature}, which is not supported. Use one without.")
        try:
            heads = config["num_attention_heads"]
            return cls(
                vocab=config["vocab_size"],
                embed=config["hidden_size"],
                mlp=config["intermediate_size"],
                layers=config["num_hidden_layers"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_dim=config.get("head_dim") or (128 if family == "qwen3" else config["hidden_size"] // heads),
                norm_epsilon=config.get("rms_norm_eps", 1e-6),
                rope=Rope.from_config(config),
                tied_head=config.get("tie_word_embeddings", False),
                qkv_bias=family == "qwen2" or config.get("attention_bias", False),
                output_bias=family != "qwen2" and config.get("attention_bias", False),
                qk_norm=family == "qwen3",
            )
        except KeyError as error:
            raise RingError(f"The base model's config.json has no {error}. Is the file complete?") from None


@dataclasses.dataclass(frozen=True)
class Experts:
    """How the base model becomes a Mixture-of-Memory Experts."""

    count: int = 1
    """Knowledge Experts in each layer. An addressed run takes more if its corpus needs them."""
    layer_share: float | None = None
    """The share of layers, counted from the top, that have experts. Left alone, it follows the recipe."""
    routed: bool = True
    """False sends every token to the Knowledge Expert: a dense model, for comparison."""

    def __post_init__(self) -> None:
        require(self.count >= 1, "Experts.count must be at least 1.")
        require(
            self.layer_share is None or 0 < self.layer_share <= 1, "Experts.layer_share must be above 0 and at most 1."
        )
        require(self.routed or self.count == 1, "Experts.routed = False needs Experts.count = 1.")

    def layers(self, architecture: Architecture) -> range:
        count = max(1, round((self.layer_share or SINGLE_PASS_LAYER_SHARE) * architecture.layers))
        return range(architecture.layers - count, architecture.layers)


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
