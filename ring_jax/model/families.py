"""The families of base models. A record says what a class in transformers does that its config.json does not."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ring_jax.errors import require

Config = Mapping[str, Any]
LayerRule = Callable[[Config, int], bool]

TENSORS = {
    "embedding": "model.embed_tokens.weight",
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
    "attention_norm": "model.layers.{}.input_layernorm.weight",
    "query": "model.layers.{}.self_attn.q_proj.weight",
    "key": "model.layers.{}.self_attn.k_proj.weight",
    "value": "model.layers.{}.self_attn.v_proj.weight",
    "output": "model.layers.{}.self_attn.o_proj.weight",
    "query_bias": "model.layers.{}.self_attn.q_proj.bias",
    "key_bias": "model.layers.{}.self_attn.k_proj.bias",
    "value_bias": "model.layers.{}.self_attn.v_proj.bias",
    "output_bias": "model.layers.{}.self_attn.o_proj.bias",
    "query_norm": "model.layers.{}.self_attn.q_norm.weight",
    "key_norm": "model.layers.{}.self_attn.k_norm.weight",
    "mlp_norm": "model.layers.{}.post_attention_layernorm.weight",
    "gate": "model.layers.{}.mlp.gate_proj.weight",
    "up": "model.layers.{}.mlp.up_proj.weight",
    "down": "model.layers.{}.mlp.down_proj.weight",
}
"""Parameter to checkpoint tensor, as most families name them. Matrices inside layers are stored as [out, in]."""

_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "attention_bias": False}


@dataclasses.dataclass(frozen=True)
class Family:
    name: str
    defaults: Config = dataclasses.field(default_factory=dict)
    """For what config.json leaves out."""
    tensors: Mapping[str, str] = dataclasses.field(default_factory=TENSORS.copy)
    """Parameters that share a tensor are stacked along its outputs, in this order."""

    activation_key: str = "hidden_act"
    biases: tuple[bool, bool] | None = None
    """Whether queries, keys and values have them, and whether the output has. None leaves both to `attention_bias`."""
    qk_norm: bool = False
    sandwich_norms: bool = False
    """Attention and the MLP have a norm after them, as well as before."""
    norms_add_one: bool = False
    """A norm multiplies by 1 + its weight."""
    scales_embedding: bool = False
    """By the root of its width."""
    query_scale_key: str | None = None
    """Scores are divided by the root of this setting, in place of the root of a head's width."""

    has_window: Callable[[Config], bool] = lambda config: False
    """Whether `sliding_window` counts at all."""
    is_local: LayerRule = lambda config, layer: True
    """Which layers it applies to, if there is no `layer_types`."""
    rotates: LayerRule = lambda config, layer: True
    local_theta_key: str | None = None
    """Local layers have an unscaled RoPE of their own, with this setting as its theta."""
    rope_aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Older names for kinds of RoPE scaling."""
    partial_rotary: bool = False
    """Whether `partial_rotary_factor` counts."""
    needs_start_token: bool = False
    """It has only seen texts that open with one, so the reader's passages do too."""

    def completed(self, config: Config) -> dict[str, Any]:
        return {**_DEFAULTS, **self.defaults, **text_config(config)}

    def sharing(self, parameter: str) -> list[str]:
        """All the parameters that lie in this one's tensor."""
        return [name for name, tensor in self.tensors.items() if tensor == self.tensors[parameter]]

    def stored(self, parameters: Mapping[str, np.ndarray], layer: int | None = None) -> dict[str, np.ndarray]:
        """A checkpoint's tensors, from one layer's parameters or those outside the layers. Matrices are [out, in]."""
        return {
            tensor.format(layer): np.concatenate([parameters[part] for part in self.sharing(name)])
            for name, tensor in self.tensors.items()
            if name in parameters and name == self.sharing(name)[0]
        }


def _smollm3_rotates(config: Config, layer: int) -> bool:
    listed = config.get("no_rope_layers")  # Despite its name, a 1 means RoPE.
    return bool(listed[layer] if listed else (layer + 1) % config["no_rope_layer_interval"])


_QWEN2 = Family(
    "Qwen2",
    {"sliding_window": 4096, "max_window_layers": 28},
    biases=(True, False),
    has_window=lambda config: bool(config.get("use_sliding_window")),
    is_local=lambda config, layer: layer >= config["max_window_layers"],
)
FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family(
        "Mistral",
        {"num_key_value_heads": 8, "sliding_window": 4096},
        biases=(False, False),
        has_window=lambda config: True,
        needs_start_token=True,
    ),
    "qwen2": _QWEN2,
    "qwen3": dataclasses.replace(
        _QWEN2,
        name="Qwen3",
        defaults={**_QWEN2.defaults, "head_dim": 128},
        biases=None,
        qk_norm=True,
    ),
    "gemma3_text": Family(
        "Gemma 3",
        {
            "vocab_size": 262_208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 131_072,
            "tie_word_embeddings": True,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        tensors=TENSORS
        | {
            "attended_norm": "model.layers.{}.post_attention_layernorm.weight",
            "mlp_norm": "model.layers.{}.pre_feedforward_layernorm.weight",
            "mlp_output_norm": "model.layers.{}.post_feedforward_layernorm.weight",
        },
        activation_key="hidden_activation",
        qk_norm=True,
        sandwich_norms=True,
        norms_add_one=True,
        scales_embedding=True,
        query_scale_key="query_pre_attn_scalar",
        has_window=lambda config: True,
        is_local=lambda config, layer: (layer + 1) % config["sliding_window_pattern"] > 0,
        local_theta_key="rope_local_base_freq",
        needs_start_token=True,
    ),
    "phi3": Family(
        "Phi-3",
        {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
        tensors=TENSORS
        | dict.fromkeys(("query", "key", "value"), "model.layers.{}.self_attn.qkv_proj.weight")
        | dict.fromkeys(("gate", "up"), "model.layers.{}.mlp.gate_up_proj.weight"),
        biases=(False, False),
        has_window=lambda config: True,
        rope_aliases={"su": "longrope", "yarn": "longrope"},
        partial_rotary=True,
    ),
    "smollm3": Family(
        "SmolLM3",
        {"num_key_value_heads": 4, "tie_word_embeddings": True, "rope_theta": 2e6, "no_rope_layer_interval": 4},
        has_window=_QWEN2.has_window,
        is_local=lambda config, layer: not _smollm3_rotates(config, layer),
        rotates=_smollm3_rotates,
    ),
}
"""By `model_type`."""

_MULTIMODAL = {"gemma3": {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}}
_SET_OUTSIDE = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "quantization_config")


def text_config(config: Config) -> Config:
    """Of a model that also sees images, the config of its language model alone. Any other is left as it is."""
    if not (own := _MULTIMODAL.get(config.get("model_type", ""))):
        return config
    return {**(config.get("text_config") or {}), **{key: config[key] for key in _SET_OUTSIDE if key in config}, **own}


def text_name(tensor: str) -> str:
    """Likewise for a tensor, which has been saved as `language_model.model.*` and as `model.language_model.*`."""
    return tensor.replace("language_model.", "", 1)


def family_of(config: Config) -> Family:
    model_type = text_config(config).get("model_type")
    name = ", ".join(config.get("architectures") or [str(model_type)])
    *others, last = (family.name for family in FAMILIES.values())
    require(
        model_type in FAMILIES,
        f"The architecture {name} (model_type {model_type!r}) is not supported. "
        f"Use a {', '.join(others)} or {last} model.",
    )
    return FAMILIES[str(model_type)]
