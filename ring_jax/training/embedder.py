"""BERT, as a sentence encoder and as a cross-encoder. It teaches the search, and no question goes through it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from ring_jax.decode.prefill import chunked, padded_rows
from ring_jax.errors import require
from ring_jax.model.base import Base
from ring_jax.parallel.sharding import replicated

Text = str | tuple[str, str]
Encoded = Int[Array, "batch length 3"]
"""For each token: its id, its type, and 1 unless it is padding."""

_BATCH, _LENGTHS = 32, (4, 8, 16, 32, 64, 96, 128, 192, 256, 384)
_LAYER = "encoder.layer.{}."


class Bert(nnx.Module):
    """Parameters keep their checkpoint's names. Those of the layers are stacked, and lose their prefix."""

    def __init__(self, files: Base, mesh: Mesh) -> None:
        config = files.json("config.json")
        kind = [config.get("model_type"), config.get("hidden_act"), config.get("position_embedding_type", "absolute")]
        require(
            kind == ["bert", "gelu", "absolute"] and files.weight_files,
            f"{files.name} is not a BERT model in safetensors. Use one such as sentence-transformers/all-MiniLM-L6-v2.",
        )
        self.heads, self.epsilon = config["num_attention_heads"], config["layer_norm_eps"]
        self.first_token = bool(files.json("1_Pooling/config.json").get("pooling_mode_cls_token"))
        tensors = {name.removeprefix("bert."): x for file in files.weight_files for name, x in load_file(file).items()}

        def param(x: np.ndarray) -> nnx.Param:
            return nnx.Param(replicated(x.astype(np.float32), mesh))

        first, numbers = _LAYER.format(0), range(config["num_hidden_layers"])
        names = [name.removeprefix(first) for name in tensors if name.startswith(first)]
        self.layers = nnx.data({x: param(np.stack([tensors[_LAYER.format(n) + x] for n in numbers])) for x in names})
        self.ends = nnx.data({x: param(tensors[x]) for x in tensors if "layer." not in x and not x.endswith("_ids")})

    def __call__(self, encoded: Encoded) -> Float[Array, "batch length embed"]:
        tokens, types, valid = jnp.unstack(encoded, axis=-1)
        indices = {"word": tokens, "token_type": types, "position": jnp.arange(tokens.shape[1])}
        x = sum(self.ends[f"embeddings.{name}_embeddings.weight"][...][index] for name, index in indices.items())

        def layer(x: Array, params: dict[str, nnx.Param]) -> tuple[Array, None]:
            names = (f"attention.self.{name}" for name in ("query", "key", "value"))
            q, k, v = (_dense(params, name, x).reshape(*tokens.shape, self.heads, -1) for name in names)
            y = jax.nn.dot_product_attention(q, k, v, mask=valid[:, None, None] > 0).reshape(x.shape)
            x = self._norm(params, "attention.output", x + _dense(params, "attention.output.dense", y))
            y = jax.nn.gelu(_dense(params, "intermediate.dense", x), approximate=False)
            return self._norm(params, "output", x + _dense(params, "output.dense", y)), None

        with jax.default_matmul_precision("highest"):
            return jax.lax.scan(layer, self._norm(self.ends, "embeddings", x), self.layers)[0]

    def _norm(self, params: dict[str, nnx.Param], name: str, x: Any) -> Array:
        scale, bias = (params[f"{name}.LayerNorm.{part}"][...] for part in ("weight", "bias"))
        return jax.nn.standardize(x, epsilon=self.epsilon) * scale + bias

    def embed(self, encoded: Encoded) -> Float[Array, "batch embed"]:
        """Of length 1."""
        states = self(encoded)
        pooled = states[:, 0] if self.first_token else jnp.sum(states * encoded[..., 2:], axis=1)
        return pooled * jax.lax.rsqrt(jnp.sum(pooled**2, axis=-1, keepdims=True) + 1e-12)

    def relevance(self, encoded: Encoded) -> Float[Array, " batch"]:
        return _dense(self.ends, "classifier", jnp.tanh(_dense(self.ends, "pooler.dense", self(encoded)[:, 0])))[:, 0]


def _dense(params: dict[str, nnx.Param], name: str, x: Array) -> Array:
    return x @ params[f"{name}.weight"][...].T + params[f"{name}.bias"][...]


@functools.partial(jax.jit, static_argnums=0)
def _call(method: Callable[[Bert, Encoded], Array], network: Bert, encoded: Encoded) -> Array:
    return method(network, encoded)


@dataclasses.dataclass(frozen=True, eq=False)
class Encoder:
    name: str
    version: str
    network: Bert
    tokenizer: Tokenizer
    mesh: Mesh
    longest: int
    """In tokens. A longer text loses its end."""

    @classmethod
    def load(cls, name: str, mesh: Mesh) -> Self:
        files = Base.fetch(name)
        network, spec = Bert(files, mesh), files.folder / "tokenizer.json"
        require(spec.exists(), f"{name} has no tokenizer.json. Save its fast tokenizer beside the weights.")
        tokenizer = Tokenizer.from_file(str(spec))
        most = files.json("config.json")["max_position_embeddings"]
        longest = min(files.json("sentence_bert_config.json").get("max_seq_length") or most, most)
        tokenizer.enable_truncation(longest)
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True  # "[SEP]" in a user's text stays text.
        return cls(name, files.revision or files.checksum, network, tokenizer, mesh, longest)

    def encode(self, texts: Sequence[Text]) -> np.ndarray:
        encodings = self.tokenizer.encode_batch(list(texts))
        most = max(map(len, encodings))
        length = min(next((size for size in _LENGTHS if size >= most), self.longest), self.longest)
        encoded = np.zeros((padded_rows(len(texts), self.mesh), length, 3), np.int32)
        for row, one in zip(encoded, encodings, strict=False):
            row[: len(one)] = np.transpose([one.ids, one.type_ids, one.attention_mask])
        return encoded

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        return self._each(Bert.embed, texts)

    def relevance(self, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        """A cross-encoder's logit for each query and passage."""
        require("classifier.weight" in self.network.ends, f"{self.name} is no cross-encoder: it has no classifier.")
        return self._each(Bert.relevance, pairs)

    def _each(self, method: Callable[[Bert, Encoded], Array], texts: Sequence[Text]) -> np.ndarray:
        """Texts of like length share a batch."""
        order = np.argsort([*map(len, self.tokenizer.encode_batch(list(texts)))], kind="stable")
        batches = chunked([texts[i] for i in order], _BATCH)
        results = [np.asarray(_call(method, self.network, self.encode(x)))[: len(x)] for x in batches]
        return np.concatenate(results)[np.argsort(order)]

    @property
    def stored_bytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.network))
