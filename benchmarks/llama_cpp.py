"""llama.cpp's rate of decoding a Llama base, with 32-bit and with 16-bit weights. It needs `gguf`, and llama-bench.

python -m benchmarks.llama_cpp [MODEL]

Build llama.cpp for the processor at hand: a package that is built for any x86-64 has no AVX.
`converted` and `serving` run an export in it, as its users would.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

from ring_jax.bundled import DEMO_BASE
from ring_jax.model.base import Base

KINDS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
TOKENS = 64


def is_installed() -> bool:
    return bool(shutil.which("llama-bench") and importlib.util.find_spec("gguf"))


def write(base: Base, folder: pathlib.Path, kind: str) -> pathlib.Path:
    """For timing alone: there is no tokenizer, and the rows of q and k keep transformers' order."""
    import gguf

    path = folder / f"{kind}.gguf"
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
            own = kind if tensor.ndim == 2 else "F32"  # As llama.cpp's converter leaves the norms.
            stored = str(names.get_name(name, try_suffixes=(".weight",)))
            writer.add_tensor(
                stored, tensor.astype(KINDS[own]).view(np.uint8), raw_dtype=gguf.GGMLQuantizationType[own]
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def seconds(path: pathlib.Path, *, flash_attention: bool) -> float:
    """For `TOKENS` steps from an empty context, by its own clock. It chooses no token."""
    threads = len(os.sched_getaffinity(0))
    options = f"-p 0 -n {TOKENS} -r 1 -t {threads} -fa {flash_attention:d} -o json".split()
    printed = subprocess.run(["llama-bench", "-m", path, *options], check=True, capture_output=True).stdout
    return json.loads(printed)[0]["avg_ns"] / 1e9


def converted(source: pathlib.Path, export: pathlib.Path, out: pathlib.Path, kind: str = "f32") -> pathlib.Path:
    """By the converter in `source`, which is a checkout of llama.cpp."""
    command = [sys.executable, source / "convert_hf_to_gguf.py", export, "--outfile", out, "--outtype", kind]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"llama.cpp's converter failed:\n{done.stderr[-2000:]}")
    return out


@contextlib.contextmanager
def serving(model: pathlib.Path, *options: str) -> Iterator[Callable[[str, int], tuple[list[int], list[int]]]]:
    """Starts llama-server. It yields a function from a question and a limit to the prompt's tokens and the response's.

    The template, the tokenizer, the sampling and the stops are all those of the file.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(route: str, **body: Any) -> Any:
        try:
            with direct.open(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode() if body else None) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise OSError(f"llama-server refused /{route}: {error.read().decode(errors='replace')}") from None

    def ask(question: str, limit: int) -> tuple[list[int], list[int]]:
        text = call("apply-template", messages=[{"role": "user", "content": question}])["prompt"]
        prompt = call("tokenize", content=text, add_special=True)["tokens"]
        return prompt, call("completion", prompt=prompt, n_predict=limit, return_tokens=True)["tokens"]

    command = ["llama-server", "-m", str(model), "--host", "127.0.0.1", "--port", str(port), "--jinja", *options]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    call("health")
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise RuntimeError(f"llama.cpp cannot load {model}:\n{log.read()[-2000:]}")
            yield ask
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base", nargs="?", default=DEMO_BASE)
    base = Base.find(parser.parse_args().base)
    with tempfile.TemporaryDirectory() as folder:
        for kind in KINDS:
            path = write(base, pathlib.Path(folder), kind)
            least = min(seconds(path, flash_attention=flash) for flash in (False, True))
            print(f"{kind}, tokens a second: {TOKENS / least:.1f}")


if __name__ == "__main__":
    main()
