"""Compiles Qwen3 for the slices that the docs name, and prints the table. It needs no TPU and no download.

python -m benchmarks.plans [CASE ...]
"""

import argparse
import json
import pathlib
import tempfile

import jax

from ring_jax.commands.plan import plan
from ring_jax.config.bindings import configure
from ring_jax.platform.chips import GIB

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
CASES = {
    "8B-v5e": ("8B", "v5e-16", "runs/paper.gin"),
    "8B-v6e": ("8B", "v6e-8", "runs/paper.gin"),
    "14B-v5p": ("14B", "v5p-16", "runs/paper.gin"),
    "colab": ("0.6B", "v5e-1", "runs/colab.gin"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)} (default: all)")
    jax.config.update("jax_platforms", "cpu")
    print("In GiB a device: the peak, and in brackets the collectives of a step.\n")
    print("| Qwen3 | slice | mesh | experts | CPT | SFT | RL | sampling | of | fits |\n" + "| --- " * 10 + "|")
    for size, tpu, gin_file in (CASES[name] for name in parser.parse_args().cases or CASES):
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "config.json").write_text(json.dumps(QWEN3[size]))
            planned = plan(folder, tpu, configure([gin_file]))
        mesh = ", ".join(f"{axis} {count}" for axis, count in planned["mesh"].items() if count > 1)
        stages = [
            f"{stage['peak_bytes'] / GIB:.1f} ({(stage['collective_bytes'] or 0) / GIB:.1f})"
            for stage in planned["stages"].values()
        ]
        experts, memory = (f"{planned[name] / GIB:.2f}" for name in ("expert_bytes", "memory_bytes"))
        print(
            "|",
            " | ".join([size, tpu, mesh, experts, *stages, memory, "yes" if planned["fits"] else "no"]),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main()
