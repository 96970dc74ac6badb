"""Writes a decoder as a checkpoint of one of transformers' own classes.

A Mixture-of-Memory Experts is a top-1 mixture whose chosen weight is normalised to 1. Expert 0 is the Basic Expert.
"""

import json
import pathlib
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from safetensors.numpy import save_file

from ring_jax.errors import require
from ring_jax.model.config import Architecture
from ring_jax.model.decoder import Decoder
from ring_jax.model.families import FAMILIES, MIXTRAL, TENSORS, Family, Mixture, family_of, text_config
from ring_jax.model.weights import COPIES
from ring_jax.platform.hosts import to_numpy

Tensors = dict[str, np.ndarray]

_SHARD_BYTES = 2**31
_MLP = ("gate", "up", "down")
_KEPT = ("bos_token_id", "eos_token_id", "pad_token_id", "rope_scaling", "rope_parameters")
_GRANITE = Mixture("granitemoe", "GraniteMoeForCausalLM", False)  # Mixtral, with the biases that some Llamas have.


def stock_mixture(family: Family, arch: Architecture) -> Mixture | None:
    """The family's mixture class, if that can be told all that this model does."""
    windows_fit = not arch.window or (family.mixture is MIXTRAL and len(arch.local_layers) == arch.layers)
    if not windows_fit or arch.rope.share < 1:
        return None
    return _GRANITE if family.mixture is MIXTRAL and arch.qkv_bias else family.mixture


def write_checkpoint(model: Decoder, base_config: Mapping[str, Any], folder: pathlib.Path) -> None:
    """Writes config.json and the weights, a few layers at a time. A model with no router keeps its base's class."""
    own, base_config = family_of(base_config), text_config(base_config)
    family = stock_mixture(own, model.arch) if model.experts.routed else None
    require(
        family or not model.experts.routed,
        f"transformers has no mixture-of-experts class with the layers of this {own.name} model, "
        "so the run cannot be exported. Use `ring serve`, or `ring share`.",
    )
    config = (
        _config(model, base_config, family) if family else {k: v for k, v in base_config.items() if k != "auto_map"}
    )
    config |= dict.fromkeys(("dtype", "torch_dtype"), np.dtype(model.execution.dtype).name)
    _write_json(folder / "config.json", config)

    files: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(_shards(_tensors(model, own, family)), 1):
        name = f"model-{number:05d}.safetensors"
        typed = {key: np.ascontiguousarray(x, model.execution.dtype) for key, x in shard.items()}
        save_file(typed, folder / name, metadata={"format": "pt"})
        shutil.copymode(folder / "config.json", folder / name)  # safetensors lets only the owner read.
        files |= dict.fromkeys(shard, name)
        total += sum(x.nbytes for x in typed.values())
    _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})


def _write_json(path: pathlib.Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _config(model: Decoder, base: Mapping[str, Any], family: Mixture) -> dict[str, Any]:
    """Every size is written out, since the new class has other defaults than the base's."""
    arch, count = model.arch, 1 + model.experts.count
    config = {name: base.get(name) for name in _KEPT} | {
        "model_type": family.model_type,
        "architectures": [family.architecture],
        "vocab_size": arch.vocab,
        "hidden_size": arch.embed,
        "intermediate_size": arch.mlp,
        "num_hidden_layers": arch.layers,
        "num_attention_heads": arch.heads,
        "num_key_value_heads": arch.kv_heads,
        "head_dim": arch.head_dim,
        "max_position_embeddings": base.get("max_position_embeddings", 2048),
        "rms_norm_eps": arch.norm_epsilon,
        "tie_word_embeddings": arch.tied_head,
        "hidden_act": arch.activation,
        "sliding_window": arch.window,
        "num_experts_per_tok": 1,
    }
    # transformers 4 reads RoPE from the first two, and 5 from the third.
    rope = {**(base.get("rope_parameters") or {}), **(base.get("rope_scaling") or {})}
    rope |= {"rope_type": arch.rope.kind, "rope_theta": arch.rope.theta}
    if arch.rope.kind == "longrope":
        rope |= {"type": "longrope", "original_max_position_embeddings": arch.rope.original_length}
    config |= {"rope_theta": arch.rope.theta, "rope_scaling": None if arch.rope.kind == "default" else rope}
    config["rope_parameters"] = rope
    if family.has_dense_layers:
        lower = list(range(model.experts.layers(arch).start))
        config |= {"num_experts": count, "moe_intermediate_size": arch.mlp, "norm_topk_prob": True}
        config |= {"mlp_only_layers": lower, "decoder_sparse_step": 1, "use_sliding_window": False}
    else:
        config["num_local_experts"] = count
    if family is _GRANITE:
        config["attention_multiplier"] = arch.head_dim**-0.5
    if family.model_type == "qwen2_moe":
        config["shared_expert_intermediate_size"] = 1
    elif family is not MIXTRAL:
        config["attention_bias"] = arch.qkv_bias
    return config


def _shards(parts: Iterator[Tensors]) -> Iterator[Tensors]:
    shard: Tensors = {}
    for part in parts:
        if sum(x.nbytes for x in shard.values()) > _SHARD_BYTES:
            yield shard
            shard = {}
        shard |= part
    yield shard


def _by_name(module: nnx.Module, layer: int) -> Tensors:
    """One layer's parameters under their names in `TENSORS` and `COPIES`, with matrices as [out, in]."""
    found = {}
    for path, param in nnx.to_flat_state(nnx.state(module)):
        x = to_numpy(jax.lax.index_in_dim(param[...], layer, keepdims=False))
        found[str(path[-2] if path[-1] == "scale" else path[-1])] = x if x.ndim == 1 or "router" in path else x.mT
    return found


def _tensors(model: Decoder, own: Family, family: Mixture | None) -> Iterator[Tensors]:
    outside = {"embedding": model.embedding, "head": model.head, "final_norm": model.final_norm.scale}
    yield {TENSORS[name]: to_numpy(param[...]) for name, param in outside.items() if param is not None}
    first = model.experts.layers(model.arch).start
    for number in range(model.arch.layers):
        layer = (
            _by_name(model.lower, number) if model.lower and number < first else _by_name(model.upper, number - first)
        )
        if family is None:
            layer |= {basic: layer[name][0] for name, basic in COPIES.items() if name in layer}
        mixed = family is not None and (number >= first or not family.has_dense_layers)
        plain = {name: x for name, x in layer.items() if not (mixed and name in _MLP)}
        # A mixture class keeps apart what the base may have fused.
        tensors = (FAMILIES["llama"] if family else own).stored(plain, number)
        if family and mixed:
            mixture = _mixture(layer, model.experts.count, family)
            tensors |= {f"model.layers.{number}.{name}.weight": x for name, x in mixture.items()}
        yield tensors


def _mixture(layer: Tensors, count: int, family: Mixture) -> Tensors:
    """In a layer that has no Knowledge Experts, every expert is the base model's MLP."""
    gate, up, down = ([layer[basic], *layer.get(name, [layer[basic]] * count)] for name, basic in COPIES.items())
    embed = gate[0].shape[1]
    rows = [layer.get("basic_row", np.zeros((1, embed))), layer.get("knowledge_rows", np.zeros((count, embed)))]
    router = np.concatenate(rows)
    if family is _GRANITE:
        stacked = {
            "router.layer": router,
            "input_linear": np.concatenate([gate, up], 1),
            "output_linear": np.stack(down),
        }
        return {f"block_sparse_moe.{name}": x for name, x in stacked.items()}
    block, names = ("mlp", [f"{name}_proj" for name in _MLP])
    if family is MIXTRAL:
        block, names = "block_sparse_moe", ["w1", "w3", "w2"]
    tensors = {"gate": router}
    for name, matrices in zip(names, (gate, up, down), strict=True):
        tensors |= {f"experts.{expert}.{name}": matrix for expert, matrix in enumerate(matrices)}
    if family.model_type == "qwen2_moe":  # It must have a shared expert, so it gets one that adds nothing.
        row = np.zeros((1, embed))
        tensors |= {f"shared_expert.{name}": row.T if name == "down_proj" else row for name in names}
        tensors["shared_expert_gate"] = row
    return {f"{block}.{name}": x for name, x in tensors.items()}
