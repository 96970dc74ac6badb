"""Each stock class that a model is exported as, in transformers and in llama.cpp."""

import functools
import json
import os
import pathlib
import re
import shutil
from typing import NamedTuple

import numpy as np
import pytest
import transformers

from ring_jax import RingError
from ring_jax.bundled import DEMO_BASE
from ring_jax.data.chat import Chat
from ring_jax.data.export import write_chat
from ring_jax.decode.likelihood import logits
from ring_jax.decode.sampler import Rules, generate
from ring_jax.model.base import Base
from ring_jax.model.config import Architecture
from ring_jax.model.decoder import Decoder
from ring_jax.model.export import write_checkpoint
from ring_jax.model.stock import remarks, stock_mixture
from ring_jax.model.weights import load_decoder
from ring_jax.settings.experts import Experts
from tests import families, llama_cpp, tiny

TOKENS = np.random.default_rng(0).integers(2, tiny.VOCAB, size=45).tolist()
SCALED = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SCALED
WHOLE = {"partial_rotary_factor": 1.0, "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 5.0, 9.0, 11.0]}
CONFIGS = families.CASES | {
    "llama": ("Llama", {"tie_word_embeddings": True}),
    "llama 3": ("Llama", {"rope_parameters": LLAMA3}),
    "llama with biases": ("Llama", {"attention_bias": True}),
    "mistral, no window": ("Mistral", {"sliding_window": None, "head_dim": 16}),
    "phi3, 4k": ("Phi3", {"sliding_window": 2047}),
    "phi3, 128k": ("Phi3", families.CASES["phi3"][1] | {"rope_parameters": families.LONG_ROPE | WHOLE}),
    "qwen2, no window": ("Qwen2", {"tie_word_embeddings": True}),
    "qwen3, no window": ("Qwen3", {"tie_word_embeddings": True, "head_dim": 16}),
    "smollm3, no window": ("SmolLM3", {"no_rope_layer_interval": 2}),
}
ROUTED, DENSE = Experts(2, 0.5), Experts(1, 0.5, routed=False)


class Export(NamedTuple):
    folder: pathlib.Path
    base: Base
    model: Decoder


def config_of(case, **changes):
    name, options = CONFIGS[case]
    return getattr(transformers, f"{name}Config")(**json.loads(json.dumps(families.SIZES | options | changes)))


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    @functools.cache
    def made(case, experts=ROUTED, never_written=(), **changes):
        source, folder = tmp_path_factory.mktemp("base"), tmp_path_factory.mktemp("export")
        theirs = families.write(source, config_of(case, **changes))
        if never_written:
            theirs.lm_head.weight[[*never_written]] = 0
            theirs.save_pretrained(source)
        base = Base.find(source)
        model = tiny.perturb(load_decoder(base, experts, tiny.on()))
        write_checkpoint(model, base.json("config.json"), folder)
        return Export(folder, base, model)

    return made


@pytest.mark.parametrize(
    ("case", "experts", "named"),
    [
        ("phi3, 128k", ROUTED, "Mixtral"),
        ("smollm3", ROUTED, "GraniteMoeSWA"),
        pytest.param("gemma3", DENSE, "Gemma3", marks=pytest.mark.slow),
        pytest.param("mistral", ROUTED, "Mixtral", marks=pytest.mark.slow),
        pytest.param("smollm3, no window", ROUTED, "GraniteMoeSWA", marks=pytest.mark.slow),
        pytest.param("qwen2", ROUTED, "GraniteMoeSWA", marks=pytest.mark.slow),
        pytest.param("phi3", DENSE, "Phi3", marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_transformers_gives_our_logits_beyond_the_window(export, case, experts, named):
    folder, base, model = export(case, experts)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert (type(theirs).__name__, any(report.values())) == (f"{named}ForCausalLM", False), report
    ours, unchanged = logits(model, TOKENS), transformers.AutoModelForCausalLM.from_pretrained(base.folder)
    assert np.abs(ours - families.logits_of(unchanged.requires_grad_(False), TOKENS)).max() > 0.1
    np.testing.assert_allclose(families.logits_of(theirs.requires_grad_(False), TOKENS), ours, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ["qwen2, no window", "qwen3, no window", "phi3, 128k", "smollm3"])
def test_the_layout_is_one_that_llama_cpp_and_vllm_read_rightly(export, case):
    folder = export(case, ROUTED).folder
    config = json.loads((folder / "config.json").read_text())
    names = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    in_layer = [{name.split(".", 3)[3] for name in names if name.startswith(f"model.layers.{n}.")} for n in range(4)]
    # llama.cpp loads the same tensors in every layer, with a router among them.
    assert all(one == in_layer[-1] for one in in_layer)
    assert any(name.endswith((".gate.weight", "router.weight", "router.layer.weight")) for name in in_layer[0])
    assert not config.get("mlp_only_layers")
    # Its qwen2moe leaves the chosen weight as it is. vLLM's transformers backend does too, unless it is told.
    assert config["model_type"] != "qwen2_moe"
    assert (config["num_experts_per_tok"], config["norm_topk_prob"]) == (1, True)
    assert config.get("logits_scaling") or "granite" not in config["model_type"]  # It loads none without this.


@pytest.mark.parametrize(
    ("case", "named", "remark"),
    [
        ("llama 3", "mixtral", None),
        ("mistral, no window", "mixtral", None),
        ("mistral", "mixtral", "first 7 tokens"),
        ("phi3, 128k", "mixtral", "llama.cpp cannot"),
        ("qwen2, no window", "granitemoe", "--model-impl transformers"),
        ("qwen3, no window", "qwen3_moe", None),
        ("smollm3, no window", "granitemoe_swa", "recent class"),
        *((case, None, None) for case in ("gemma3", "phi3", "qwen3")),
    ],
)
def test_each_model_gets_its_class_and_is_told_its_limits(case, named, remark):
    arch = Architecture.from_config(config_of(case).to_dict())
    assert getattr(stock_mixture(arch), "model_type", None) == named
    assert [remark in one for one in remarks(arch, ROUTED)] == [True] * bool(remark)
    assert not remarks(arch, DENSE)


def test_a_model_with_no_class_is_not_written(export):
    with pytest.raises(RingError, match="No stock mixture class has the layers of this Gemma 3"):
        export("gemma3", ROUTED)


def test_every_server_is_told_to_decode_greedily(base, chat, tmp_path):
    write_chat(base, chat.stop_ids, 99, tmp_path)
    read = transformers.GenerationConfig.from_pretrained(tmp_path)
    # vLLM takes its defaults from this dictionary, which leaves out whatever equals transformers' own.
    assert read.to_diff_dict().items() >= {"temperature": 0, "max_new_tokens": 99}.items()
    assert (read.do_sample, read.eos_token_id) == (False, [*chat.stop_ids])


@pytest.mark.parametrize("present", [True, False])
def test_a_sentencepiece_vocabulary_brings_its_scores_or_a_warning(base, chat, tmp_path, capsys, present):
    source = shutil.copytree(base.folder, tmp_path / "base")
    tokenizer = base.json("tokenizer.json")
    tokenizer["model"]["byte_fallback"] = True
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    if present:
        (source / "tokenizer.model").write_text("scores")
    write_chat(Base.find(source), chat.stop_ids, 9, tmp_path)
    assert (tmp_path / "tokenizer.model").exists() == present == ("tokenise wrongly" not in capsys.readouterr().err)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "experts"),
    [
        *((case, ROUTED) for case in ("llama", "llama 3", "llama with biases", "mistral, no window", "phi3, 4k")),
        *((f"{case}, no window", ROUTED) for case in ("qwen2", "qwen3", "smollm3")),
        ("llama", DENSE),
    ],
    ids=lambda value: value if isinstance(value, str) else "routed" if value.routed else "dense",
)
def test_llama_cpp_writes_our_tokens(export, case, experts, tmp_path):
    """Its converter knows tokenizers by their hashes, so these models get a real one."""
    if not (os.environ.get("LLAMA_CPP") and shutil.which("llama-server")):
        pytest.skip("Set LLAMA_CPP to a checkout of llama.cpp, and put llama-server on the PATH.")
    source, real = pathlib.Path(os.environ["LLAMA_CPP"]), Base.find(DEMO_BASE, weights=False)
    chat, questions = Chat(real), ["What does Orvale mine?", "When does the 2nd ferry leave Tarn's harbour?"]
    # llama-server refuses to return a response that is not UTF-8.
    broken = tuple(token for token, text in enumerate(chat.spellings(real.architecture.vocab)) if "\ufffd" in text)
    folder, _, model = export(case, experts, broken, vocab_size=real.architecture.vocab)
    write_chat(real, chat.stop_ids, 48, folder)
    prompts = [*map(chat.prompt, questions)]
    ours = generate(model, prompts, 48, Rules.of(chat.stop_ids))
    assert len({token for tokens in ours for token in tokens}) > 8  # A model that repeats itself would show little.
    exact = "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"
    try:
        file = llama_cpp.converted(source, folder, tmp_path / "model.gguf")
        with llama_cpp.serving(file, "--ctx-size", "256", "--parallel", "1", "--threads", "1", *exact) as ask:
            assert [ask(question, 48) for question in questions] == [*zip(prompts, ours, strict=True)]
    except RuntimeError as error:
        if too_old := re.search(
            "GraniteMoeSWAForCausalLM is not supported|unknown model arch.*granite.swa", str(error)
        ):
            pytest.skip(f"This llama.cpp is older than the class: {too_old[0]}")
        raise
