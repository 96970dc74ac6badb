"""Checkpoints that transformers wrote, against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from ring_jax import RingError
from ring_jax.data.chat import Chat
from ring_jax.decode.likelihood import logits
from ring_jax.decode.sampler import Rules, generate
from ring_jax.model.base import Base
from ring_jax.model.export import write_checkpoint
from ring_jax.model.weights import load_decoder
from ring_jax.settings.experts import Experts
from tests import tiny

LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
CASES = {
    "llama": ("Llama", {}),
    "llama, tied, with biases": ("Llama", {"tie_word_embeddings": True, "attention_bias": True}),
    "llama 3 scaling": ("Llama", {"rope_parameters": LLAMA3 | SCALED}),
    "linear scaling": ("Llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}}),
    "qwen2": ("Qwen2", {}),
    "qwen3, yarn": ("Qwen3", {"head_dim": 16, "rope_parameters": {"rope_type": "yarn"} | SCALED}),
}
TOKENS = np.random.default_rng(0).integers(96, size=45).tolist()


def written(folder, case, **saving):
    family, options = CASES[case]
    config = getattr(transformers, f"{family}Config")(
        vocab_size=96,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
        **options,
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # Biases start at 0 and norms at 1, where a mix-up would not show.
            parameter += 0.2 * torch.randn_like(parameter)
        model.save_pretrained(folder, **saving)
        return model(torch.tensor([TOKENS])).logits[0].numpy()


def our_logits(folder, mesh=None):
    return logits(load_decoder(Base.find(folder), Experts(), tiny.on(mesh)), TOKENS)


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("case", CASES)
def test_logits_match(tmp_path, case):
    expected = written(tmp_path, case)
    np.testing.assert_allclose(our_logits(tmp_path), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("case", "experts"),
    [*((case, Experts(2, 0.6)) for case in CASES), ("qwen3, yarn", Experts()), ("llama", Experts(routed=False))],
    ids=str,
)
def test_an_export_gives_our_logits_in_transformers(tmp_path, case, experts):
    unchanged, exported = written(tmp_path / "base", case), tmp_path / "exported"
    exported.mkdir()
    base = Base.find(tmp_path / "base")
    model = tiny.perturb(load_decoder(base, experts, tiny.on()))
    write_checkpoint(model, base.json("config.json"), exported)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(exported, output_loading_info=True)
    assert not any(report.values()), report
    ours = logits(model, TOKENS)
    assert np.abs(ours - unchanged).max() > 0.1
    np.testing.assert_allclose(theirs(torch.tensor([TOKENS])).logits[0].detach(), ours, atol=1e-4, rtol=0)


def test_sharded_files_load_onto_a_mesh(tmp_path):
    expected = written(tmp_path, "qwen2", max_shard_size="20KB")
    assert len(Base.find(tmp_path).weight_files) > 2
    np.testing.assert_allclose(our_logits(tmp_path, {"fsdp": 2, "tensor": 2}), expected, atol=1e-4, rtol=0)


def test_the_older_rope_schema(tmp_path):
    def to_older(config):
        config["rope_scaling"] = config.pop("rope_parameters")
        config["rope_theta"] = config["rope_scaling"].pop("rope_theta")

    expected = written(tmp_path, "llama 3 scaling")
    edit_config(tmp_path, to_older)
    np.testing.assert_allclose(our_logits(tmp_path), expected, atol=1e-4, rtol=0)


def test_a_tied_checkpoint_may_hold_a_head_but_an_untied_one_must(tmp_path):
    expected = written(tmp_path, "llama, tied, with biases")
    tensors = load_file(tmp_path / "model.safetensors")
    edit_config(tmp_path, lambda config: config.update(tie_word_embeddings=False))
    with pytest.raises(RingError, match=r"no tensor lm_head\.weight"):
        our_logits(tmp_path)
    edit_config(tmp_path, lambda config: config.update(tie_word_embeddings=True))
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()}, tmp_path / "model.safetensors")
    np.testing.assert_allclose(our_logits(tmp_path), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"attn_logit_softcapping": 30.0}, "soft-capped"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "dynamic"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, change, named):
    with pytest.raises(RingError, match=named):
        Base.find(tiny.write_base(tmp_path, **change))


@pytest.mark.slow
def test_the_real_smollm2_writes_the_same_text():
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "Why is the sky blue?"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = oracle.generate(**prompt, max_new_tokens=24, do_sample=False)[0].tolist()
    base = Base.find(name)
    chat, model = Chat(base), load_decoder(base, Experts(), tiny.on())
    assert chat.prompt(question) + generate(model, [chat.prompt(question)], 24, Rules.of(chat.stop_ids))[0] == expected
