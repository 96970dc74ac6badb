"""A tiny checkpoint of each family, written by transformers. Every window is shorter than the tests' texts."""

import json

import torch
import transformers

from tests import tiny

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 5.0, 9.0],
}
GEMMA = {
    "head_dim": 16,
    "query_pre_attn_scalar": 24,
    "sliding_window": 7,
    "sliding_window_pattern": 2,
    "rope_theta": 500.0,
    "rope_local_base_freq": 20.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
QWEN = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
GEMMA4 = {
    "head_dim": 8,
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 16.0, "original_max_position_embeddings": 8}
MINISTRAL3 = YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4, "logits_scaling": 2.0}
GRANITE4 = GRANITE | {"num_local_experts": 0, "shared_intermediate_size": 40, "position_embedding_type": "rope"}
CASES = {
    "gemma4": ("Gemma4Text", GEMMA4),
    "gemma4 unified": ("Gemma4UnifiedText", GEMMA4 | {"attention_k_eq_v": False}),
    "ministral": ("Ministral", {"head_dim": 16, "sliding_window": 7, "layer_types": GEMMA4["layer_types"]}),
    "ministral3": ("Ministral3", {"head_dim": 16, "rope_parameters": MINISTRAL3}),
    "olmo2": ("Olmo2", {}),
    "olmo3": ("Olmo3", {"sliding_window": 7, "rope_scaling": YARN}),
    "granite": ("Granite", GRANITE),
    "granite4": ("GraniteMoeHybrid", GRANITE4 | {"layer_types": ["attention"] * 4, "mamba_n_heads": 4}),
    "gemma3": ("Gemma3Text", GEMMA),
    "mistral": ("Mistral", {"sliding_window": 7, "head_dim": 16}),
    "phi3": ("Phi3", {"sliding_window": 7, "original_max_position_embeddings": 20, "rope_parameters": LONG_ROPE}),
    "smollm3": ("SmolLM3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 7}),
    "qwen2": ("Qwen2", QWEN),
    "qwen3": ("Qwen3", QWEN | {"head_dim": 16}),
}
SIZES = {
    "vocab_size": tiny.VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}


def config_of(case, **changes):
    name, options = CASES[case]
    return getattr(transformers, f"{name}Config")(**json.loads(json.dumps(SIZES | options | changes)))


def write(folder, config):
    """Returns the model, as the oracle."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.requires_grad_(False)
    for parameter in model.parameters():  # Biases start at 0 and norms at 1, where a mix-up would not show.
        parameter += 0.2 * torch.randn_like(parameter)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer += 0.2 * torch.randn_like(buffer)
    model.save_pretrained(folder)
    return model


def logits_of(oracle, tokens, **options):
    return oracle(torch.tensor([[*tokens]]), **options).logits[0].numpy()
