"""What a corpus of the paper's size needs, as `ring plan --units` counts it. It compiles and downloads nothing."""

import json
import pathlib
import tempfile

from ring_jax.commands.plan import plan
from ring_jax.settings import Settings

_SHARED = {"model_type": "qwen3", "vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 1e6}
_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
QWEN3 = {
    size: _SHARED | dict(zip(_NAMES, shape, strict=True))
    for size, shape in {
        "0.6B": (1024, 3072, 28, 16, True),
        "8B": (4096, 12288, 36, 32, False),
        "14B": (5120, 17408, 40, 40, False),
    }.items()
}

_UNITS = 1_600_000


def main() -> None:
    columns = ["Qwen3", "units", "experts", "their parameters", "addresses", "finder", "v5e chips, at least", "v6e"]
    print(f"| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")
    for size, config in QWEN3.items():
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "config.json").write_text(json.dumps(config))
            v5e, v6e = (plan(folder, tpu, Settings(), units=_UNITS)["capacity"] for tpu in ("v5e-16", "v6e-16"))
        sizes = (f"{v5e[f'{part}_parameters'] / 1e9:.1f}B" for part in ("expert", "address", "finder"))
        cells = size, f"{_UNITS:,}", v5e["experts"], *sizes, v5e["least_chips"], v6e["least_chips"]
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
