"""`decode_1` and `decode_32`: greedy decoding of one MoME by our sampler, and by transformers as a Mixtral."""

import functools
import pathlib
import tempfile
from typing import Any

import jax
import numpy as np
import torch
import transformers

from benchmarks.speed import timing
from ring_jax.config.settings import Settings
from ring_jax.decode.sampler import Rules, generate
from ring_jax.model.base import Base
from ring_jax.model.config import Experts
from ring_jax.model.decoder import Decoder
from ring_jax.model.export import write_checkpoint
from ring_jax.model.weights import load_decoder
from ring_jax.placement.startup import start

PROMPT_TOKENS, NEW_TOKENS = 32, 64


def _mixture(base: Base) -> Decoder:
    """Experts in every layer, as a Mixtral has. Random routers send about half of the tokens to each."""
    settings = Settings(experts=Experts(layer_share=1.0))
    model = load_decoder(base, settings.experts, start(settings, base.architecture).execution)
    assert model.upper.experts is not None
    rows, memory = model.upper.experts.router.knowledge_rows, model.upper.experts.memory_down
    rows[...] = rows[...] + jax.random.normal(jax.random.key(0), rows.shape)
    memory[...] = 0.9 * memory[...]
    return model


def compare(base: Base, batches: tuple[int, ...], repeats: int, *, compiled: bool) -> dict[int, dict[str, Any]]:
    model = _mixture(base)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(model, base.json("config.json"), pathlib.Path(folder))
        mixtral = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        prompts = np.random.default_rng(0).integers(3, model.arch.vocab, size=(max(batches), PROMPT_TOKENS))
        return {batch: _compare(model, mixtral, prompts[:batch], repeats, compiled) for batch in batches}


def _compare(model: Decoder, mixtral: Any, prompts: np.ndarray, repeats: int, compiled: bool) -> dict[str, Any]:
    def theirs(experts: str, tokens: int = NEW_TOKENS, **options: Any) -> np.ndarray:
        mixtral.set_experts_implementation(experts)
        ids = torch.from_numpy(prompts)
        options |= {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return mixtral.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, PROMPT_TOKENS:].numpy()

    def ours() -> np.ndarray:
        return np.array(generate(model, prompts.tolist(), NEW_TOKENS, Rules.of([model.arch.vocab])))

    # batched_mm copies an expert for each token, so it is tried only on one row.
    implementations = ["eager", "grouped_mm", *["batched_mm"] * (len(prompts) == 1)]
    ways = {
        f"{experts} experts, {cache} cache": functools.partial(theirs, experts, cache_implementation=cache)
        for experts in implementations
        for cache in ("dynamic", "static")
    }
    trials = timing.in_turns({name: functools.partial(way, NEW_TOKENS // 4) for name, way in ways.items()}, 1)
    best = min(trials, key=lambda name: trials[name].seconds)
    works = {"ours": ours, best: ways[best]}
    if compiled:
        config: Any = transformers.CompileConfig(mode="default")
        config._compile_all_devices = True  # By default it compiles only on an accelerator.
        works["torch.compile"] = functools.partial(
            theirs,
            "batched_mm" if len(prompts) == 1 else "grouped_mm",
            cache_implementation="static",
            compile_config=config,
        )
    outputs: dict[str, np.ndarray] = {}
    times = timing.in_turns(
        {name: functools.partial(_keep, outputs, name, work) for name, work in works.items()}, repeats
    )
    # Rounding can flip a close choice, and a row then goes its own way, so the start is compared.
    agreement = float(np.mean(outputs["ours"][:, :8] == outputs[best][:, :8]))
    assert agreement > 0.9, f"The two models are not the same: {agreement:.0%} of their first tokens agree."
    ours_seconds, *others = (time.seconds for time in times.values())
    return {"ratio": min(others) / ours_seconds, "tokens": len(prompts) * NEW_TOKENS, "timings": times}


def _keep(outputs: dict[str, np.ndarray], name: str, work: Any) -> None:
    outputs[name] = work()
