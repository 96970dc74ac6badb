"""Runs an export in llama.cpp, as its users would."""

import contextlib
import json
import pathlib
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any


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
