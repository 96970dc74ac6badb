"""Pretrains the tiny base model, and saves it as a Hugging Face Llama folder."""

import json
import pathlib
import random
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks.facts.pretraining_text import CHAT_TEMPLATE, END, START, sample_text
from ring_jax.console import say
from ring_jax.model import weights
from ring_jax.model.config import Architecture, Execution, Experts
from ring_jax.model.decoder import causal
from ring_jax.model.experts import Routing
from ring_jax.platform.sharding import make_mesh

Params = dict[str, jax.Array]
"""By the names of `weights.TENSORS`, stacked over layers."""

SHAPE = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
_ROWS, _EPOCHS, _LEARNING_RATE = 32, 2, 6e-3
_TOKENIZER_TEXTS = 8192
_PADDING = -1
_ONE_STACK = Experts(layer_share=1.0)


def pretrain(folder: pathlib.Path, steps: int) -> None:
    rng = random.Random("pretraining")
    texts = [sample_text(rng) for _ in range(max(steps * _ROWS // _EPOCHS, _TOKENIZER_TEXTS))]
    tokenizer = _train_tokenizer(texts[:_TOKENIZER_TEXTS])
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": tokenizer.get_vocab_size(),
        "eos_token_id": tokenizer.token_to_id(END),
        "tie_word_embeddings": True,
        **SHAPE,
    }
    tokenizer.enable_padding(pad_id=config["vocab_size"])
    tokens = np.array([encoding.ids for encoding in tokenizer.encode_batch_fast(texts)], np.int32)
    tokens[tokens == config["vocab_size"]] = _PADDING
    tokenizer.no_padding()
    params = _fit(Architecture.from_config(config), tokens, steps)

    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE, "eos_token": END}))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(_checkpoint_tensors(params), folder / "model.safetensors")


def _train_tokenizer(texts: Sequence[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    # The language runs out of merges well below the trainer's limit, which leaves one token for each word.
    trainer = trainers.BpeTrainer(
        special_tokens=[START, END], initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator((text.replace(START, "\n").replace(END, "\n") for text in texts), trainer)
    return tokenizer


def _fit(arch: Architecture, tokens: np.ndarray, steps: int) -> Params:
    execution = Execution(make_mesh({}, jax.devices()[:1]))
    rng = np.random.default_rng(0)
    schedule = optax.warmup_cosine_decay_schedule(0, _LEARNING_RATE, steps // 20, steps)
    decayed = {name: not name.endswith("norm") for name in weights.TENSORS}
    params = _initial_params(arch, execution, rng)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(schedule, b2=0.95, weight_decay=0.1, mask={name: decayed[name] for name in params}),
    )

    def loss(params: Params, rows: jax.Array) -> jax.Array:
        # With `Routing.BASIC` the decoder is a plain Llama, and its Knowledge Experts are never read.
        model = weights.build(arch, _ONE_STACK, execution, lambda name, _, like: params.get(name, jnp.zeros_like(like)))
        inputs, targets = rows[:, :-1].clip(0), rows[:, 1:]
        hidden, _, _ = model(inputs, *causal(inputs), Routing.BASIC)
        losses = optax.softmax_cross_entropy_with_integer_labels(model.logits(hidden), targets.clip(0))
        return losses.mean(where=targets != _PADDING)

    @jax.jit
    def update(params: Params, state: optax.OptState, rows: jax.Array) -> tuple[Params, optax.OptState, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(params, rows)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    state = jax.jit(optimizer.init)(params)
    for step in range(1, steps + 1):
        params, state, value = update(params, state, tokens[rng.integers(len(tokens), size=_ROWS)])
        if step % max(1, steps // 10) == 0:
            say(f"Pretraining step {step}/{steps}: loss {value:.3f}")
    return params


def _initial_params(arch: Architecture, execution: Execution, rng: np.random.Generator) -> Params:
    params, scale = {}, 0.5 * arch.embed**-0.5

    def record(name: str, layers: range | None, like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        if name not in weights.LEARNED:
            values = np.ones(like.shape) if name.endswith("norm") else rng.normal(0, scale, like.shape)
            params[name] = jax.device_put(values.astype(np.float32), like.sharding)
        return like

    weights.build(arch, _ONE_STACK, execution, record)
    return params


def _checkpoint_tensors(params: Params) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    for name, values in jax.device_get(params).items():
        stored = weights.TENSORS[name]
        if "{}" in stored:
            tensors |= {stored.format(i): np.ascontiguousarray(layer.T) for i, layer in enumerate(values)}
        else:
            tensors[stored] = values
    return tensors
