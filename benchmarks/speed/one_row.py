"""`decode_1`: greedy decoding of one row of the base model, by our sampler and by llama.cpp."""

import functools
import pathlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks import llama_cpp
from benchmarks.speed import timing
from ring_jax.decode.prefill import Prompts
from ring_jax.decode.sampler import Decoding, Rows, Rules
from ring_jax.model.base import Base
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import BASIC, Routing
from ring_jax.model.startup import start
from ring_jax.model.weights import load_decoder
from ring_jax.settings import Settings
from ring_jax.settings.experts import Experts


def _model(base: Base, dtype: str) -> Decoder:
    settings = Settings.from_dict({"hardware": {"dtype": dtype}})
    return load_decoder(base, Experts(layer_share=1 / 8), start(settings, base.architecture).execution)


def _ours(model: Decoder) -> float:
    """The steps after the prompt, which is all that llama-bench times."""
    prompts, new = Prompts.pad([[1]], model.execution.mesh), llama_cpp.TOKENS + 1
    rows: Any = prompts, np.full((1, prompts.tokens.shape[1] + new), BASIC, np.int32), np.array([new], np.int32)
    steps = iter(Decoding(model, Rows(*rows), Rules.of([model.arch.vocab], routing=Routing.BASIC)))
    next(steps)
    return timing.seconds(lambda: next(steps))


def compare(base: Base, repeats: int, folder: pathlib.Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The base model's weights fit in 16 bits, which our float32 takes advantage of. So it is also timed without."""
    plain = _model(base, "float32")
    models = {"32": plain, "32, unrounded": jax.tree.map(lambda x: x * (1 + 2**-20), plain)}
    models["16"] = _model(base, "bfloat16")
    works: dict[str, Callable[[], float]] = {name: functools.partial(_ours, model) for name, model in models.items()}
    for work in works.values():
        work()
    for kind in llama_cpp.KINDS:
        path = llama_cpp.write(base, folder, kind)
        ways = [functools.partial(llama_cpp.seconds, path, flash_attention=flash) for flash in (False, True)]
        works[kind] = min(ways, key=lambda way: way())
    rounds = [{name: work() for name, work in works.items()} for _ in range(repeats)]
    rates = {name: llama_cpp.TOKENS / statistics.median(times[name] for times in rounds) for name in works}
    for name, own, peers in (
        ("decode_1_32_bits", "32", ["F32"]),
        ("decode_1_32_bits_unrounded", "32, unrounded", ["F32"]),
        ("decode_1_16_bits", "16", ["F16", "BF16"]),
    ):
        best = max(rates[peer] for peer in peers)
        shown = f"{rates[own]:.0f} tokens a second, to {best:.0f}"
        yield name, {"ratio": rates[own] / best, "measured": shown, "rates": rates, "rounds": rounds}
