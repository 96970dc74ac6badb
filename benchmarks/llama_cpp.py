"""llama.cpp's decode rate on a Llama base in float32: the ceiling for a CPU. It needs `gguf`, and llama-bench.

python -m benchmarks.llama_cpp [MODEL]
"""

import argparse
import os
import subprocess
import tempfile

import gguf
import ml_dtypes  # noqa: F401  It lets NumPy read bfloat16.
import numpy as np
from safetensors.numpy import load_file

from ring_jax.bundled import DEMO_BASE
from ring_jax.model.base import Base


def _write(base: Base, path: str) -> None:
    """For timing alone: there is no tokenizer, and the rows of q and k keep transformers' order."""
    arch, writer = base.architecture, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(arch.vocab)
    writer.add_context_length(2048)
    writer.add_embedding_length(arch.embed)
    writer.add_feed_forward_length(arch.mlp)
    writer.add_block_count(arch.layers)
    writer.add_head_count(arch.heads)
    writer.add_head_count_kv(arch.kv_heads)
    writer.add_layer_norm_rms_eps(arch.norm_epsilon)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, arch.layers)
    for file in base.weight_files:
        for name, tensor in load_file(file).items():
            writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight",))), tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base", nargs="?", default=DEMO_BASE)
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        _write(Base.find(parser.parse_args().base), file.name)
        threads = str(len(os.sched_getaffinity(0)))
        subprocess.run(["llama-bench", "-m", file.name, "-p", "0", "-n", "64", "-t", threads], check=True)


if __name__ == "__main__":
    main()
