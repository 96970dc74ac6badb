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
CASES = {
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
    model.save_pretrained(folder)
    return model


def logits_of(oracle, tokens, **options):
    return oracle(torch.tensor([[*tokens]]), **options).logits[0].numpy()
