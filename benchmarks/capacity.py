"""What a corpus of the paper's size needs, as `ring plan --units` counts it. It compiles and downloads nothing."""

import json
import pathlib
import tempfile

from benchmarks.plans import QWEN3
from ring_jax.commands.plan import plan
from ring_jax.config.settings import Settings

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
