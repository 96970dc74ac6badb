"""The families that have windows, or differ by layer, against transformers."""

import dataclasses
import functools
import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, processors

from ring_jax import RingError
from ring_jax.corpus.records import Unit
from ring_jax.data.chat import Chat
from ring_jax.data.responses import Context, Responses
from ring_jax.decode.beams import find_openings
from ring_jax.decode.likelihood import branch_log_likelihoods, logits
from ring_jax.decode.prefill import Prompts, prefill
from ring_jax.decode.sampler import Rules, generate
from ring_jax.decode.slots import Slots
from ring_jax.decode.stops import Endings
from ring_jax.model import costs
from ring_jax.model.attention import Packed
from ring_jax.model.base import Base
from ring_jax.model.config import Architecture
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.model.weights import load_decoder, named
from ring_jax.settings.experts import Experts
from ring_jax.settings.training import LEARNED
from tests import families, tiny
from tests.families import CASES, logits_of

TOKENS = np.random.default_rng(0).integers(2, tiny.VOCAB, size=45).tolist()
close = functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=0)


def each(*in_ci):
    """The others add nothing that these do not compute, and what they read from their configs is checked apart."""
    return pytest.mark.parametrize(
        "case", [pytest.param(case, marks=[] if case in in_ci else [pytest.mark.slow]) for case in CASES]
    )


class Pair(NamedTuple):
    base: Base
    ours: Decoder
    theirs: torch.nn.Module


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    @functools.cache
    def made(case):
        folder = tmp_path_factory.mktemp(case)
        theirs, base = families.write(folder, families.config_of(case)), Base.find(folder)
        share = 0.75 if case == "gemma3" else 1.0  # An odd layer starts its second scan. One scan compiles sooner.
        return Pair(base, load_decoder(base, Experts(layer_share=share), tiny.on()), theirs)

    return made


@each("gemma3", "phi3")
def test_logits_match_with_the_cache(pair, case):
    @jax.jit
    def continued(model, prompts, rest):
        filled = prefill(model, prompts, len(rest), Routing.BASIC, None)
        new = jnp.arange(filled.visible.shape[1]) - filled.cache.slot
        mask = filled.visible[:, None] | ((new >= 0) & (new <= jnp.arange(len(rest))[:, None]))
        hidden = model(rest[None], mask.sum(-1) - 1, filled.cache.replace(mask=mask), Routing.BASIC)[0]
        return jnp.concatenate([filled.logits, model.logits(hidden)[0]])

    _, ours, theirs = pair(case)
    prompts = Prompts.pad([TOKENS[:25]], ours.execution.mesh)
    close(continued(ours, prompts, np.array(TOKENS[25:])), logits_of(theirs, TOKENS)[24:])


def packed_loss(model, learned, routing=Routing.KNOWLEDGE):
    """Two examples behind an opening of 4, so that the second's positions are not its places in the row."""
    tokens, positions = np.array([TOKENS]), np.r_[0:24, 4:25][None]
    view = Packed(np.repeat([9, 1, 2], [4, 20, 21])[None], np.zeros(tokens.shape, bool), shared_prefix=4)
    graph, _, rest = nnx.split(model, named(*LEARNED), ...)
    model = nnx.merge(graph, learned, rest)
    scores = model.logits(model(tokens, positions, view, routing)[0])[0]
    return -jax.nn.log_softmax(scores)[np.arange(44), tokens[0, 1:]].mean(), scores


step = jax.jit(jax.value_and_grad(packed_loss, argnums=1, has_aux=True), static_argnums=2)


def assert_packed_logits_match(scores, theirs):
    close(scores[:24], logits_of(theirs, TOKENS[:24]))
    close(scores[24:], logits_of(theirs, TOKENS[:4] + TOKENS[24:])[4:])


@each("gemma3", "gemma4", "granite4", "ministral3", "mistral", "olmo3", "phi3", "smollm3")
def test_packed_logits_match_and_a_few_steps_lower_the_loss(pair, case):
    _, ours, theirs = pair(case)
    learned, losses = nnx.state(ours, named(*LEARNED)), []
    for number in range(3):
        (loss, scores), gradients = step(ours, learned, Routing.KNOWLEDGE)
        if not number:
            assert_packed_logits_match(scores, theirs)
        learned = jax.tree.map(
            lambda x, slope: jax.device_put(np.subtract(x, 0.02 * np.array(slope)), x.sharding), learned, gradients
        )
        losses.append(float(loss))
    assert losses[0] > losses[1] > losses[2]


def test_a_norm_after_the_experts_does_not_cancel_the_routers_gradient(pair):
    ours = pair("gemma3").ours
    block = jax.tree.map(lambda stack: np.asarray(stack)[0], ours.upper)
    x, route = np.random.default_rng(0).normal(size=(1, 5, 32)).astype(np.float32), np.ones((1, 5), np.int32)

    def total(experts):
        return experts(x, block.mlp, Routing.LEARNED, route, ours.backend, block.mlp_output_norm)[0].sum()

    assert np.abs(jax.jit(jax.grad(total))(block.experts).router.knowledge_rows[...]).max() > 0.1


def test_the_kernel_is_given_each_layers_window(pair):
    base, _, theirs = pair("gemma3")
    ours = load_decoder(base, Experts(layer_share=1.0), tiny.on({"fsdp": 2, "tensor": 2}, attention="interpret"))
    assert_packed_logits_match(jax.jit(packed_loss)(ours, nnx.state(ours, named(*LEARNED)))[1], theirs)


def test_a_window_reaches_both_ways_in_dual_causal_attention(pair):
    _, ours, theirs = pair("mistral")
    at = np.arange(len(TOKENS))
    context = at >= 20
    seen = np.where(context[:, None], context & (at <= at[:, None]), context | (at <= at[:, None]))
    mask = torch.tensor(np.where(seen & (abs(at - at[:, None]) < 7), 0, -np.inf), dtype=torch.float32)
    view = Packed(np.ones((1, len(at)), int), context[None])
    found = jax.jit(lambda model: model.logits(model(np.array([TOKENS]), at[None], view, Routing.BASIC)[0]))(ours)
    close(found[0], logits_of(theirs, TOKENS, attention_mask=mask[None, None]))


def test_fused_tensors_are_cut_for_a_mesh_and_joined_again(pair):
    base, whole, _ = pair("phi3")
    cut = load_decoder(base, whole.experts, tiny.on({"fsdp": 2, "tensor": 2}))
    for one, other in zip(jax.tree.leaves(cut), jax.tree.leaves(whole), strict=True):
        np.testing.assert_array_equal(one, other)
    parts = {name: np.asarray(getattr(whole.upper.attention, name)[...])[0].T for name in ("value", "key", "query")}
    [(name, joined)] = base.family.stored(parts, 0).items()
    np.testing.assert_array_equal(joined, load_file(base.weight_files[0])[name])


def test_long_rope_keeps_its_short_factors_for_a_short_text(pair):
    _, ours, theirs = pair("phi3")
    for length in (20, 21):
        close(logits(ours, TOKENS[:length]), logits_of(theirs, TOKENS[:length]))


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_language_model_is_taken_from_a_gemma_that_also_sees(tmp_path, pair, prefix):
    base, alone, _ = pair("gemma3")
    tensors = {name.replace("model.", prefix, 1): x for name, x in load_file(base.weight_files[0]).items()}
    save_file(tensors | {"vision_tower.post_layernorm.weight": np.ones(3)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": base.json("config.json")}))
    taken = load_decoder(Base.find(tmp_path), alone.experts, tiny.on())
    assert taken.arch == alone.arch
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(model)) for model in (taken, alone)))


@pytest.mark.slow
def test_logits_match_those_of_a_gemma_that_also_sees(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=families.config_of("gemma3"), vision_config=vision)
    theirs = families.write(tmp_path, config)
    close(logits(load_decoder(Base.find(tmp_path), Experts(), tiny.on()), TOKENS), logits_of(theirs, TOKENS))


def test_a_passage_is_read_behind_the_start_token_if_the_tokenizer_adds_one(tmp_path, chat):
    folder, context = tiny.write_base(tmp_path), Context((Unit("Orvale", "Blue salt."),))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    plain = Responses(chat).passage(context)
    assert Responses(Chat(Base.find(folder))).passage(context) == [0, *plain] and plain[0] != 0


SMALL = {key: families.SIZES[key] for key in ("vocab_size", "hidden_size", "intermediate_size")}
SMALL |= {"num_hidden_layers": 30, "num_attention_heads": 8}
FACTORS = {"short_factor": [1.0, 2.0], "long_factor": [3.0, 4.0]}
AS_PUBLISHED = [
    {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "num_hidden_layers": 8},
    {"model_type": "gemma4_unified", "text_config": {"attention_k_eq_v": True, "num_global_key_value_heads": 1}},
    {"model_type": "olmo3", **SMALL, "rope_theta": 5e5, "rope_scaling": families.YARN},
    {"model_type": "ministral", **SMALL},
    {"model_type": "gemma3_text"},
    {"model_type": "gemma3_text", **SMALL, **families.GEMMA},
    {"model_type": "gemma3", "text_config": {"hidden_size": 2560, "rope_scaling": families.GEMMA["rope_scaling"]}},
    {"model_type": "mistral", **SMALL},
    {"model_type": "mistral", **SMALL, "sliding_window": None, "head_dim": None},
    {"model_type": "phi3", **SMALL, "sliding_window": 2047},
    {"model_type": "phi3", **SMALL, "max_position_embeddings": 131072, "rope_scaling": {"type": "su", **FACTORS}},
    {"model_type": "smollm3", **SMALL},
    {"model_type": "smollm3", **SMALL, "use_sliding_window": True, "sliding_window": 9},
    {"model_type": "qwen2", **SMALL, "num_key_value_heads": 2, "use_sliding_window": True},
    {"model_type": "qwen2", **SMALL, "num_key_value_heads": 2, "use_sliding_window": False, "sliding_window": 9},
    {"model_type": "qwen3", **SMALL, "num_key_value_heads": 2, **families.QWEN},
]


@pytest.mark.parametrize("config", AS_PUBLISHED, ids=lambda config: config["model_type"])
def test_an_old_or_sparse_config_means_what_transformers_completes_it_to(config):
    theirs = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    ours, text = Architecture.from_config(config), theirs.get_text_config()
    full = Architecture.from_config(json.loads(theirs.to_json_string(use_diff=False)))
    for name in ("rope", "local_rope"):
        if (rope := getattr(full, name)) and rope.kind in ("default", "proportional"):  # It has no use for the length.
            rope = dataclasses.replace(rope, original_length=getattr(ours, name).original_length)
            full = dataclasses.replace(full, **{name: rope})
    assert ours == full
    kinds = getattr(text, "layer_types", None) or ["sliding_attention" if text.sliding_window else ""] * ours.layers
    assert ours.window == text.sliding_window
    assert [*ours.local_layers] == [n for n, kind in enumerate(kinds) if kind == "sliding_attention"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gemma2"}, "nearest that works is Gemma 3. Use a Llama, Mistral, .* or SmolLM3 model"),
        ({"model_type": "qwen3_5"}, "nearest that works is Qwen3"),
        ({"model_type": "qwen4"}, "nearest that works is Qwen3"),
        ({"model_type": "gemma4_text"}, "an embedding for each layer.* or Gemma 3"),
        ({"model_type": "granitemoehybrid"}, "layers of linear_attention.* no H"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma3", "quantization_config": {"bits": 4}}, "quantised"),
        ({"hidden_act": "relu"}, "the activation relu"),
        ({"layer_types": ["chunked_attention"] * 30}, "chunked_attention"),
        ({"layer_types": ["full_attention"]}, "more layers than layer_types"),
        ({"model_type": "phi3", "rope_scaling": {"type": "longrope", "short_factor": [1.0]}}, "needs 2 of each"),
    ],
)
def test_what_the_decoder_would_get_wrong_is_refused(change, named):
    with pytest.raises(RingError, match=named):
        Architecture.from_config({"model_type": "mistral", **SMALL, **change})


def test_capped_logits_give_the_loss_and_the_gradient_that_plain_code_does(pair):
    ours, targets = pair("gemma4").ours, np.array([TOKENS[:9]])
    hidden = np.random.default_rng(0).normal(size=(1, 9, 32)).astype(np.float32)

    def plain(hidden):
        scores = 3 * jnp.tanh(hidden @ ours.embedding[...].T / 3)
        return jnp.take_along_axis(jax.nn.log_softmax(scores / 0.7), targets[..., None], -1).sum()

    found = jax.value_and_grad(lambda hidden: ours.log_probs(hidden, targets, targets >= 0, 0.7).sum())(hidden)
    jax.tree.map(close, found, jax.value_and_grad(plain)(hidden))


@pytest.mark.parametrize("case", ["gemma4", "ministral3"])
def test_a_model_that_also_sees_images_gives_its_language_model(tmp_path, case):
    text = families.config_of(case, pad_token_id=0)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}
    if case == "gemma4":
        config = transformers.Gemma4Config(text_config=text, vision_config=vision | {"num_key_value_heads": 1})
    else:
        config = transformers.Mistral3Config(text_config=text, vision_config=vision | {"model_type": "pixtral"})
    theirs = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    theirs.save_pretrained(tmp_path)
    close(logits(load_decoder(Base.find(tmp_path), Experts(), tiny.on()), TOKENS), logits_of(theirs, TOKENS))


def test_a_window_saves_the_products_that_it_hides(pair):
    arch, length = dataclasses.replace(pair("gemma3").base.architecture, window=100), 400
    hidden = np.tri(length, k=-100).sum() / length * len(arch.local_layers)
    saved = costs.forward_flops(dataclasses.replace(arch, local_layers=()), length) - costs.forward_flops(arch, length)
    assert saved == pytest.approx(4 * hidden * arch.heads * arch.head_dim, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gemma3", "phi3"])
def test_every_way_of_decoding_keeps_to_the_window(pair, case):
    _, ours, theirs = pair(case)
    prompt, text = TOKENS[:25], TOKENS[:25]
    for _ in range(12):
        text = [*text, int(logits_of(theirs, text)[-1].argmax())]
    for prompts in ([prompt], [prompt, TOKENS[:30]]):  # A lone row has its own form of the weights.
        assert prompt + generate(ours, prompts, 12, Rules.of([]))[0] == text
    slots = Slots(ours, [], 2, 64)
    slots.enter(1, prompt, 12)
    assert prompt + slots.step(12)[1][0] == text

    def likelihood(rest):
        scores = jax.nn.log_softmax(logits_of(theirs, [*prompt, *rest]))
        return scores[np.arange(len(rest)) + len(prompt) - 1, np.array(rest)].sum()

    rests = [TOKENS[25:35], TOKENS[35:]]
    close(branch_log_likelihoods(ours, [(prompt, rests)])[0], [*map(likelihood, rests)], atol=1e-3)
    never = Endings.of(["a"] * tiny.VOCAB, {"b": 0})
    [beams] = find_openings(ours, [prompt], [2], prompt[-1:], width=3, steps=10, endings=never)
    assert len(beams) == 3
    close([beam.search_log_prob for beam in beams], [likelihood(beam.tokens) for beam in beams], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["xla", "interpret_gpu"])
def test_every_backends_experts_use_the_familys_activation(pair, attention):
    base, _, theirs = pair("gemma3")
    ours = load_decoder(base, Experts(2, 1.0), tiny.on(attention=attention))
    for routing in (Routing.LEARNED, Routing.RECITE_BY_ROW):
        scores = jax.jit(packed_loss, static_argnums=2)(ours, nnx.state(ours, named(*LEARNED)), routing)[1]
        assert_packed_logits_match(scores, theirs)
