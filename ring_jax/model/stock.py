"""The stock mixture-of-experts classes that a model can be exported as.

A Mixture-of-Memory Experts is a top-1 mixture whose chosen weight is normalised to 1. A class is here only if
transformers, vLLM and llama.cpp all have it and all normalise. That rules out Qwen2's own, where llama.cpp does not.
"""

import dataclasses

from ring_jax.model.config import Architecture
from ring_jax.settings.experts import Experts


@dataclasses.dataclass(frozen=True)
class Mixture:
    model_type: str
    architecture: str
    router: str
    experts: tuple[str, ...]
    """A layer's tensors. Three are each expert's gate, up and down; two hold every expert's gate with up, and down."""


MIXTRAL = Mixture(
    "mixtral",
    "MixtralForCausalLM",
    "block_sparse_moe.gate.weight",
    tuple(f"block_sparse_moe.experts.{{}}.{name}.weight" for name in ("w1", "w3", "w2")),
)
QWEN3 = Mixture(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    "mlp.gate.weight",
    tuple(f"mlp.experts.{{}}.{name}_proj.weight" for name in ("gate", "up", "down")),
)
GRANITE = Mixture(
    "granitemoe",
    "GraniteMoeForCausalLM",
    "block_sparse_moe.router.layer.weight",
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
)
"""Mixtral, with biases in attention."""
GRANITE_BY_LAYER = Mixture(
    "granitemoe_swa",
    "GraniteMoeSWAForCausalLM",
    "block_sparse_moe.router.weight",
    ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
)
"""The same, where each layer may have a window or not, and RoPE or not."""


def stock_mixture(arch: Architecture) -> Mixture | None:
    """The most widely served class that can be told all that this model does."""
    if arch.post_norms or arch.activation != "silu" or arch.rope.share < 1 or arch.rope.query_growth:
        return None
    plain = not (arch.window or arch.unrotated_layers)
    if {arch.embedding_scale, arch.query_scale, arch.residual_scale, arch.logit_scale} != {1}:
        return GRANITE if plain else GRANITE_BY_LAYER
    if arch.qk_norm:
        return QWEN3 if plain else None
    if not (arch.qkv_bias or arch.unrotated_layers) and len(arch.local_layers) in (0, arch.layers):
        return MIXTRAL
    return GRANITE if plain else GRANITE_BY_LAYER


def remarks(arch: Architecture, experts: Experts) -> list[str]:
    """Where a server does less than transformers does with this model's export."""
    mixture = stock_mixture(arch) if experts.routed else None
    applies = {
        "vLLM's own Granite class has no biases in attention, so serve this with --model-impl transformers.": (
            mixture in (GRANITE, GRANITE_BY_LAYER) and arch.qkv_bias
        ),
        f"{GRANITE_BY_LAYER.architecture} is a recent class, which older servers and converters do not have.": (
            mixture is GRANITE_BY_LAYER
        ),
        "llama.cpp cannot run this model: its converter drops the LongRoPE factors of this class, with no error.": (
            mixture and arch.rope.kind == "longrope"
        ),
        f"llama.cpp gives this class no sliding window, so it agrees only for a text's first {arch.window} tokens.": (
            mixture is MIXTRAL and arch.window and arch.rope.kind != "longrope"
        ),
    }
    return [remark for remark, true in applies.items() if true]
