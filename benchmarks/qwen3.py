"""The configs of Qwen3, for what can be planned or compiled with no weights."""

_SHARED = {"model_type": "qwen3", "vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 1e6}
_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
_SHAPES = {"0.6B": (1024, 3072, 28, 16, True), "1.7B": (2048, 6144, 28, 16, True), "8B": (4096, 12288, 36, 32, False)}
QWEN3 = {size: _SHARED | dict(zip(_NAMES, shape, strict=True)) for size, shape in _SHAPES.items()}
