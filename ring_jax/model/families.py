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
    qk_norm_spans_heads: bool = False
    value_norm: bool = False
    """It has no weights."""
    pre_norms: bool = True
    post_norms: bool = False
    """Whether attention and the MLP each have a norm before them, and one after them."""
    layer_scales: bool = False
    """Each layer multiplies its result by a number of its own."""
    norms_add_one: bool = False
    """A norm multiplies by 1 + its weight."""
    embedding_scale: Callable[[Config], float] = lambda config: 1.0
    score_scale: Callable[[Config], float] | None = None
    """What attention's scores are multiplied by, if not by one over the root of a head's width."""
    residual_scale: Callable[[Config], float] = lambda config: 1.0
    logit_scale: Callable[[Config], float] = lambda config: 1.0
    mlp_key: str = "intermediate_size"
    global_heads: Callable[[Config], tuple[int, int]] | None = None
    """The width and the number of key heads in layers with no window, if they differ from the others'."""
    unsupported: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Settings that must be off, and what each turns on."""
    nearest: str = ""
    """What to use in place of a checkpoint that has one on."""

    has_window: Callable[[Config], bool] = lambda config: False
    """Whether `sliding_window` counts at all."""
    is_local: LayerRule = lambda config, layer: True
    """Which layers it applies to, if there is no `layer_types`."""
    rotates: LayerRule = lambda config, layer: True
    local_theta: Callable[[Config], float] | None = None
    """Local layers have an unscaled RoPE of their own."""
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


def _gemma4_global_heads(config: Config) -> tuple[int, int]:
    keys = config["attention_k_eq_v"] and config.get("num_global_key_value_heads")
    own = {"head_dim": config["global_head_dim"], "num_key_value_heads": keys}
    if "per_layer_config" in config:
        own = next(iter((config["per_layer_config"] or {}).values()), {})
    return own.get("head_dim") or config["head_dim"], own.get("num_key_value_heads") or config["num_key_value_heads"]


_POST_NORMS = TENSORS | {
    "attended_norm": "model.layers.{}.post_attention_layernorm.weight",
    "mlp_norm": "model.layers.{}.pre_feedforward_layernorm.weight",
    "mlp_output_norm": "model.layers.{}.post_feedforward_layernorm.weight",
}
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_GEMMA3 = Family(
    "Gemma 3",
    _GEMMA | {"vocab_size": 262_208, "num_hidden_layers": 26, "query_pre_attn_scalar": 256, "sliding_window": 4096},
    tensors=_POST_NORMS,
    activation_key="hidden_activation",
    qk_norm=True,
    post_norms=True,
    norms_add_one=True,
    embedding_scale=lambda config: config["hidden_size"] ** 0.5,
    score_scale=lambda config: config["query_pre_attn_scalar"] ** -0.5,
    has_window=lambda config: True,
    is_local=lambda config, layer: (layer + 1) % config["sliding_window_pattern"] > 0,
    local_theta=lambda config: config["rope_local_base_freq"],
    needs_start_token=True,
)
_GEMMA4 = dataclasses.replace(
    _GEMMA3,
    name="Gemma 4",
    defaults=_GEMMA
    | {
        "vocab_size": 262_144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "global_head_dim": 512,
        "attention_k_eq_v": False,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    },
    tensors=_POST_NORMS | {"layer_scale": "model.layers.{}.layer_scalar"},
    value_norm=True,
    layer_scales=True,
    norms_add_one=False,
    score_scale=lambda config: 1.0,
    is_local=lambda config, layer: (layer + 1) % 6 > 0 and layer + 1 < config["num_hidden_layers"],
    global_heads=_gemma4_global_heads,
    unsupported={
        "hidden_size_per_layer_input": "an embedding for each layer",
        "num_kv_shared_layers": "layers that share their keys",
        "enable_moe_block": "a mixture of experts",
        "attention_bias": "biases in attention",
    },
    nearest="a dense Gemma 4 model whose name has no E, or Gemma 3",
)
_MISTRAL = Family(
    "Mistral",
    {"num_key_value_heads": 8, "sliding_window": 4096},
    biases=(False, False),
    has_window=lambda config: True,
    needs_start_token=True,
)
_OLMO2 = Family(
    "OLMo 2",
    {"rms_norm_eps": 1e-5},
    tensors=_POST_NORMS,
    qk_norm=True,
    qk_norm_spans_heads=True,
    pre_norms=False,
    post_norms=True,
)
_GRANITE = Family(
    "Granite",
    dict.fromkeys(("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), 1.0),
    embedding_scale=lambda config: config["embedding_multiplier"],
    score_scale=lambda config: config["attention_multiplier"],
    residual_scale=lambda config: config["residual_multiplier"],
    logit_scale=lambda config: 1 / config["logits_scaling"],
)
_QWEN2 = Family(
    "Qwen2",
    {"sliding_window": 4096, "max_window_layers": 28},
    biases=(True, False),
    has_window=lambda config: bool(config.get("use_sliding_window")),
    is_local=lambda config, layer: layer >= config["max_window_layers"],
)
FAMILIES = {
    "llama": Family("Llama"),
    "mistral": _MISTRAL,
    "ministral": dataclasses.replace(_MISTRAL, name="Ministral"),
    "ministral3": dataclasses.replace(
        _MISTRAL, name="Ministral 3", defaults={"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
    ),
    "qwen2": _QWEN2,
    "qwen3": dataclasses.replace(
        _QWEN2,
        name="Qwen3",
        defaults={**_QWEN2.defaults, "head_dim": 128},
        biases=None,
        qk_norm=True,
    ),
    "gemma3_text": _GEMMA3,
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": dataclasses.replace(
        _GEMMA4, defaults={**_GEMMA4.defaults, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
    ),
    "olmo2": _OLMO2,
    "olmo3": dataclasses.replace(
        _OLMO2,
        name="OLMo 3",
        defaults={**_OLMO2.defaults, "sliding_window": 4096, "rope_theta": 5e5},
        has_window=lambda config: True,
        is_local=lambda config, layer: (layer + 1) % 4 > 0,
        local_theta=lambda config: 5e5,
    ),
    "granite": _GRANITE,
    "granitemoehybrid": dataclasses.replace(
        _GRANITE,
        defaults={**_GRANITE.defaults, "num_local_experts": 8, "layer_types": ["linear_attention"]},
        tensors=TENSORS
        | dict.fromkeys(("gate", "up"), "model.layers.{}.shared_mlp.input_linear.weight")
        | {"down": "model.layers.{}.shared_mlp.output_linear.weight"},
        mlp_key="shared_intermediate_size",
        rotates=lambda config, layer: config.get("position_embedding_type") == "rope",
        unsupported={"num_local_experts": "a mixture of experts"},
        nearest="a Granite model whose name has no H",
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

_MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "mistral3": "mistral",
}
"""To the `model_type` of the language model, unless its config names another."""
_NEAREST = {"qwen": "Qwen3", "gemma": "Gemma 3", "tral": "Ministral 3", "olmo": "OLMo 3", "granite": "Granite"}
_SET_OUTSIDE = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "quantization_config")


def text_config(config: Config) -> Config:
    """Of a model that also sees images, the config of its language model alone. Any other is left as it is."""
    if not (own := _MULTIMODAL.get(config.get("model_type", ""))):
        return config
    text = {"model_type": own, **(config.get("text_config") or {})}
    if config["model_type"] == "mistral3":
        text["tie_word_embeddings"] = text.get("tie_word_embeddings", True)
    named = f"{text['model_type'].removesuffix('_text').title().replace('_', '')}ForCausalLM"
    return text | {key: config[key] for key in _SET_OUTSIDE if config.get(key) is not None} | {"architectures": [named]}


def text_name(tensor: str) -> str:
    """Likewise for a tensor, which has been saved as `language_model.model.*` and as `model.language_model.*`."""
    return tensor.replace("language_model.", "", 1)


def family_of(config: Config) -> Family:
    model_type = text_config(config).get("model_type")
    name = ", ".join(config.get("architectures") or [str(model_type)])
    *others, last = dict.fromkeys(family.name for family in FAMILIES.values())
    nearest = [f"The nearest that works is {own}. " for part, own in _NEAREST.items() if part in str(model_type)]
    require(
        model_type in FAMILIES,
        f"The architecture {name} (model_type {model_type!r}) is not supported. {''.join(nearest)}"
        f"Use a {', '.join(others)} or {last} model.",
    )
    return FAMILIES[str(model_type)]
