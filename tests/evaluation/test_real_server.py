"""The client and the teacher against `transformers serve`, a server that this project did not write."""

import contextlib
import importlib.resources
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import huggingface_hub
import pytest

from ring_jax.corpus.questions.synthesis import synthesise
from ring_jax.corpus.records import Unit
from ring_jax.corpus.text.units import sentence_spans
from ring_jax.endpoint.client import Client
from ring_jax.settings.data import Endpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextlib.contextmanager
def serve(model, log):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    program = Path(sys.executable).with_name("transformers")
    command = [program, "serve", model, "--host=127.0.0.1", f"--port={port}", "--device=cpu", "--dtype=float32"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "OMP_NUM_THREADS": "1"}
    with log.open("w") as output, subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + 300
            while not is_up(f"http://127.0.0.1:{port}/health"):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def is_up(url):
    try:
        return httpx.get(url).is_success
    except httpx.TransportError:
        return False


def demo_units():
    for line in (importlib.resources.files("ring_jax") / "bundled/demo_corpus.jsonl").read_text().splitlines():
        document = json.loads(line)
        spans = sentence_spans(document["text"])
        yield Unit(document["title"], document["text"][: spans[2][1]], document["id"])


@pytest.mark.slow
def test_a_small_served_model_writes_questions_that_outlive_the_server(tmp_path, monkeypatch):
    for package in ("transformers", "torch", "accelerate", "fastapi", "uvicorn", "openai"):
        pytest.importorskip(package)
    model = huggingface_hub.snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer*", "*.safetensors"])
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    units = list(demo_units())

    def teach(url):
        client = Client(Endpoint(url, model, concurrency=2, retries=1, max_tokens=48), tmp_path / "cache")
        return list(synthesise(units, range(len(units)), client, questions_per_unit=2, announce=print))

    with serve(model, tmp_path / "server.log") as url:
        triples = teach(url)
    print(*triples, sep="\n")
    assert triples
    assert all(triple.reference in units[triple.unit].content for triple in triples)
    assert teach(url) == triples
