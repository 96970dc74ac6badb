"""Writes a decoder as a checkpoint of one of transformers' own classes. Expert 0 is the Basic Expert."""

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
from ring_jax.model import stock
from ring_jax.model.config import Architecture
from ring_jax.model.decoder import Decoder
from ring_jax.model.families import FAMILIES, TENSORS, Family, family_of, text_config
from ring_jax.model.weights import COPIES
from ring_jax.parallel.hosts import to_numpy

Tensors = dict[str, np.ndarray]

_SHARD_BYTES = 2**31
_KEPT = ("bos_token_id", "eos_token_id", "pad_token_id")
_NO_SINK = -1e4
"""An attention sink's logit that takes no weight, and is finite in float16."""


def write_checkpoint(model: Decoder, base_config: Mapping[str, Any], folder: pathlib.Path) -> None:
    """Writes config.json and the weights, a few layers at a time. A model with no router keeps its base's class."""
    family, mixture = family_of(base_config), stock.stock_mixture(model.arch) if model.experts.routed else None
    require(mixture or not model.experts.routed, f"No stock mixture class has the layers of this {family.name} model.")
    require(
        not model.arch.stored_heads, f"A {family.name} model cannot be exported, since its heads have been widened."
    )
    if mixture:
        config = _config(model.arch, family.completed(base_config), mixture, 1 + model.experts.count)
    else:
        config = {key: value for key, value in text_config(base_config).items() if key != "auto_map"}
    config |= dict.fromkeys(("dtype", "torch_dtype"), np.dtype(model.execution.dtype).name)
    _write_json(folder / "config.json", config)

    files: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(_shards(_tensors(model, family, mixture)), 1):
        name = f"model-{number:05d}.safetensors"
        typed = {key: np.ascontiguousarray(x, model.execution.dtype) for key, x in shard.items()}
        save_file(typed, folder / name, metadata={"format": "pt"})
        shutil.copymode(folder / "config.json", folder / name)  # safetensors lets only the owner read.
        files |= dict.fromkeys(shard, name)
        total += sum(x.nbytes for x in typed.values())
    _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})


def _write_json(path: pathlib.Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _config(arch: Architecture, base: Mapping[str, Any], mixture: stock.Mixture, experts: int) -> dict[str, Any]:
    """Everything is written out: the new class has other defaults than the base's, and so does each server."""
    config = {name: base.get(name) for name in _KEPT} | {
        "model_type": mixture.model_type,
        "architectures": [mixture.architecture],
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
        "attention_bias": arch.qkv_bias,
        "sliding_window": arch.window,
        "num_experts" if mixture is stock.QWEN3 else "num_local_experts": experts,
        "num_experts_per_tok": 1,
        "norm_topk_prob": True,  # vLLM's transformers backend reads it for every class, and would assume False.
        **_rope(arch, base),
    }
    if mixture is stock.QWEN3:
        config |= {"moe_intermediate_size": arch.mlp, "mlp_only_layers": [], "decoder_sparse_step": 1}
    if mixture in (stock.GRANITE, stock.GRANITE_BY_LAYER):
        config |= {
            "embedding_multiplier": arch.embedding_scale,
            "residual_multiplier": arch.residual_scale,
            "logits_scaling": 1 / arch.logit_scale,
            "attention_multiplier": arch.query_scale * arch.head_dim**-0.5,
        }
    if mixture is stock.GRANITE_BY_LAYER:
        rotates = [layer not in arch.unrotated_layers for layer in range(arch.layers)]
        config |= {
            "layer_types": [f"{'sliding' if n in arch.local_layers else 'full'}_attention" for n in range(arch.layers)],
            "sliding_window": arch.window or config["max_position_embeddings"],
            "layer_rope_theta": [arch.rope.theta * one for one in rotates],
            "no_rope_layers": [*map(int, rotates)],  # The same, for llama.cpp. Despite its name, a 1 means RoPE.
            "shared_intermediate_size": 0,
        }
    return config


def _rope(arch: Architecture, base: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 4 reads the first two, and 5 the third."""
    rope = {**(base.get("rope_parameters") or {}), **(base.get("rope_scaling") or {})}
    rope |= {"rope_type": arch.rope.kind, "rope_theta": arch.rope.theta}
    rope.pop("partial_rotary_factor", None)
    if arch.rope.kind == "longrope":  # Phi-3 has older names for it, and keeps its length elsewhere.
        rope |= {"type": "longrope", "original_max_position_embeddings": arch.rope.original_length}
    scaling = None if arch.rope.kind == "default" else rope
    return {"rope_theta": arch.rope.theta, "rope_scaling": scaling, "rope_parameters": rope}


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


def _tensors(model: Decoder, family: Family, mixture: stock.Mixture | None) -> Iterator[Tensors]:
    arch = model.arch
    outside = {"embedding": model.embedding, "head": model.head, "final_norm": model.final_norm.scale}
    yield {TENSORS[name]: to_numpy(param[...]) for name, param in outside.items() if param is not None}
    first = model.experts.layers(arch).start
    for number in range(arch.layers):
        layer = (
            _by_name(model.lower, number) if model.lower and number < first else _by_name(model.upper, number - first)
        )
        if not mixture:
            yield family.stored(layer | {own: layer[name][0] for name, own in COPIES.items() if name in layer}, number)
            continue
        mixed = _mixture(layer, model.experts.count, mixture)
        if mixture is stock.GRANITE_BY_LAYER:
            mixed["self_attn.sinks"] = np.full(arch.heads, _NO_SINK)
        if arch.qkv_bias:  # In a mixture class the output then has one too.
            layer.setdefault("output_bias", np.zeros(arch.embed))
        rest = {name: x for name, x in layer.items() if name not in COPIES.values()}
        # A mixture class keeps apart what the base may have fused.
        yield FAMILIES["llama"].stored(rest, number) | {f"model.layers.{number}.{name}": x for name, x in mixed.items()}


def _mixture(layer: Tensors, count: int, mixture: stock.Mixture) -> Tensors:
    """llama.cpp needs experts in every layer. Where there are no Knowledge Experts, each is the base model's MLP."""
    gate, up, down = ([layer[basic], *layer.get(name, [layer[basic]] * count)] for name, basic in COPIES.items())
    embed = gate[0].shape[1]
    rows = [layer.get("basic_row", np.zeros((1, embed))), layer.get("knowledge_rows", np.zeros((count, embed)))]
    tensors = {mixture.router: np.concatenate(rows)}
    if len(mixture.experts) == 2:
        return tensors | dict(zip(mixture.experts, (np.concatenate([gate, up], 1), np.stack(down)), strict=True))
    for name, matrices in zip(mixture.experts, (gate, up, down), strict=True):
        tensors |= {name.format(expert): matrix for expert, matrix in enumerate(matrices)}
    return tensors
