"""`decode_32`: greedy decoding by our sampler and by transformers, of the dense base model and of a mixture."""

import functools
import pathlib
import tempfile
from typing import Any

import jax
import numpy as np
import torch
import transformers

from benchmarks.speed import timing
from ring_jax.decode.sampler import Rules, generate
from ring_jax.model.base import Base
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.model.export import write_checkpoint
from ring_jax.model.startup import start
from ring_jax.model.weights import load_decoder
from ring_jax.settings import Settings
from ring_jax.settings.experts import Experts

ROWS, PROMPT_TOKENS, NEW_TOKENS = 32, 32, 64


def _mixture(base: Base) -> Decoder:
    """Experts in every layer, as a Mixtral has. Random routers send about half of the tokens to each."""
    settings = Settings(experts=Experts(layer_share=1.0))
    model = load_decoder(base, settings.experts, start(settings, base.architecture).execution)
    assert model.upper.experts is not None and model.upper.experts.router is not None
    rows, memory = model.upper.experts.router.knowledge_rows, model.upper.experts.memory_down
    rows[...] = rows[...] + jax.random.normal(jax.random.key(0), rows.shape)
    memory[...] = 0.9 * memory[...]
    return model


def compare(base: Base, repeats: int, *, dense: bool, compiled: bool) -> dict[str, Any]:
    model = _mixture(base)
    with tempfile.TemporaryDirectory() as folder:
        if not dense:
            write_checkpoint(model, base.json("config.json"), pathlib.Path(folder))
        peer = transformers.AutoModelForCausalLM.from_pretrained(base.folder if dense else folder, dtype=torch.float32)
        prompts = np.random.default_rng(0).integers(3, model.arch.vocab, size=(ROWS, PROMPT_TOKENS))
        return _compare(model, peer, prompts, repeats, dense, compiled)


def _compare(
    model: Decoder, peer: Any, prompts: np.ndarray, repeats: int, dense: bool, compiled: bool
) -> dict[str, Any]:
    def theirs(experts: str | None, tokens: int = NEW_TOKENS, **options: Any) -> np.ndarray:
        if experts:
            peer.set_experts_implementation(experts)
        ids = torch.from_numpy(prompts)
        options |= {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return peer.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, PROMPT_TOKENS:].numpy()

    def ours() -> np.ndarray:
        rules = Rules.of([model.arch.vocab], routing=Routing.BASIC if dense else Routing.LEARNED)
        return np.array(generate(model, prompts.tolist(), NEW_TOKENS, rules))

    # batched_mm is left out, since it copies an expert for each token.
    ways = {
        f"{experts or 'no'} experts, {cache} cache": functools.partial(theirs, experts, cache_implementation=cache)
        for experts in ([None] if dense else ["eager", "grouped_mm"])
        for cache in ("dynamic", "static")
    }
    trials = timing.in_turns({name: functools.partial(way, NEW_TOKENS // 8) for name, way in ways.items()}, 1, 0)
    best = min(trials, key=lambda name: trials[name].seconds)
    works = {"ours": ours, best: ways[best]}
    if compiled:
        config: Any = transformers.CompileConfig(mode="default")
        config._compile_all_devices = True  # By default it compiles only on an accelerator.
        options = {"cache_implementation": "static", "compile_config": config}
        works["torch.compile"] = functools.partial(theirs, None if dense else "grouped_mm", **options)
    outputs: dict[str, np.ndarray] = {}
    times = timing.in_turns(
        {name: functools.partial(_keep, outputs, name, work) for name, work in works.items()}, repeats, warm_ups=1
    )
    # Rounding can flip a close choice, and a row then goes its own way, so the start is compared.
    agreement = float(np.mean(outputs["ours"][:, :8] == outputs[best][:, :8]))
    assert agreement > 0.9, f"The two models are not the same: {agreement:.0%} of their first tokens agree."
    ours_seconds, *others = (time.seconds for time in times.values())
    tokens = len(prompts) * NEW_TOKENS
    shown = f"{tokens / ours_seconds:.0f} tokens a second, to {tokens / min(others):.0f}"
    return {"ratio": min(others) / ours_seconds, "measured": shown, "timings": times}


def _keep(outputs: dict[str, np.ndarray], name: str, work: Any) -> None:
    outputs[name] = work()
