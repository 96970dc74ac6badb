"""The forms that a CPU decodes with, and what they cost in memory."""

import dataclasses
import gc
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.reference import reference_attention
from ring_jax.decode.likelihood import logits
from ring_jax.decode.prefill import Prompts
from ring_jax.decode.sampler import Rows, Rules, generate, start
from ring_jax.model.attention import Packed
from ring_jax.model.backends import matrices
from ring_jax.model.backends.cpu import OneCPU
from ring_jax.model.backends.per_layer import product
from ring_jax.model.decoder import causal
from ring_jax.model.experts import NO_ROUTE, Routing
from ring_jax.model.weights import abstract_decoder, load_decoder
from ring_jax.settings.experts import Experts
from tests import tiny


@pytest.fixture
def model(base):
    return tiny.perturb(load_decoder(base, Experts(layer_share=0.6), tiny.on()))


def gates(model):
    return model.for_decoding().upper.mlp.gate.get_value()


def rounded(tree):
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(x.dtype), tree)


@pytest.mark.parametrize(("form", "rows"), [("shared", 1), ("shared", 3), ("copied", 1), ("copied", 3), ("halved", 1)])
def test_each_form_decodes_as_the_stacked_model_does(model, monkeypatch, form, rows):
    monkeypatch.setattr(matrices, "_MOST_BYTES_COPIED", 10**9 * (form != "shared"))
    if form == "halved":  # But for the experts, as after the paper's training.
        experts, model = model.upper.experts, rounded(model)
        model.upper.experts = experts
    assert (model.for_one_row().upper.mlp.gate.get_value().matrices[0].dtype == jnp.uint32) == (form == "halved")
    assert np.shares_memory(gates(model).matrices[0], model.upper.mlp.gate[...]) == (form == "shared")
    prompts = [[5 + row, 6, 7] for row in range(rows)]
    for prompt, output in zip(prompts, generate(model, prompts, 8, Rules.of([tiny.VOCAB])), strict=True):
        assert logits(model, prompt + output)[len(prompt) - 1 : -1].argmax(-1).tolist() == output


def test_a_row_in_bfloat16_takes_tokens_that_float32_puts_at_the_top(base, model):
    brief = tiny.perturb(load_decoder(base, Experts(layer_share=0.6), tiny.on(dtype=jnp.bfloat16)))
    [output] = generate(brief, [[5, 6, 7]], 8, Rules.of([tiny.VOCAB], routing=Routing.BASIC))
    scores = logits(load_decoder(base, model.experts, model.execution), [5, 6, 7, *output])[2:-1]
    assert (scores.max(-1) - scores[range(8), output]).max() < 0.2


@pytest.mark.parametrize("inputs", [7, 64 * 37, 64 * 66])
def test_only_weights_that_lose_nothing_are_halved_and_any_width_multiplies_rightly(inputs):
    rng = np.random.default_rng(0)
    x, exact = (
        rng.normal(size=(1, inputs)).astype(np.float32),
        rounded(jnp.asarray(rng.normal(size=(2, 3, inputs, 5)))),
    )
    stacks = [exact, exact.at[0, 0, 0, 0].mul(1 + 2**-20)]
    forms = matrices.for_decoding(stacks, tiny.on(), one_row=True)
    assert [form.matrices[0].dtype == jnp.uint32 for form in forms] == [inputs % 2 == 0, False]
    for form in forms:
        chosen = form.replace(layer=jnp.int32(1)).of_expert(jnp.int32(2))
        np.testing.assert_allclose(product(jnp.asarray(x), chosen), x @ np.asarray(exact)[1, 2], atol=1e-3)


def test_a_copy_is_made_once_and_goes_with_the_weights_that_it_is_of(model):
    first = gates(model)
    assert gates(model).matrices[0] is first.matrices[0]
    gc.collect()
    kept = len(model.execution.kept)
    for scale in (2, 4, 8):
        model.upper.mlp.gate[...] = 2 * model.upper.mlp.gate[...]
        np.testing.assert_array_equal(gates(model).matrices[0], scale * first.matrices[0])
    gc.collect()
    assert len(model.execution.kept) == kept


def test_a_prefill_does_not_copy_the_whole_cache_in_each_layer(base):
    model = load_decoder(base, Experts(layer_share=1.0), tiny.on()).for_decoding()
    rows = Rows(Prompts.pad([[5, 6]] * 2, model.execution.mesh), np.full((2, 128), NO_ROUTE), np.full(2, 8))
    arguments = model, rows, Rules(np.zeros(0, np.int32), routing=Routing.BASIC)
    cache = start(*arguments).cache
    shapes = "|".join(",".join(map(str, half.shape)) for half in (cache.keys, cache.values))
    as_users_have_it = {"xla_cpu_use_fusion_emitters": True} if "emitters" in os.environ.get("XLA_FLAGS", "") else {}
    loops = start.lower(*arguments).compile(as_users_have_it).as_text().partition("\nENTRY")[0]
    operations = re.findall(rf"= f32\[(?:{shapes})\]\S* ([\w-]+)\(", loops)
    assert "dynamic-update-slice" in operations and "copy" not in operations


@pytest.mark.parametrize("prefix", [0, 3])
def test_attention_over_short_examples_skips_nothing_that_they_see(prefix):
    rng = np.random.default_rng(prefix)
    lengths = [[prefix, *rng.choice([1, 9, 9], 30)] for _ in range(2)]
    ids = np.stack([np.repeat(np.arange(1, 32), row)[:96] for row in lengths])
    q, k, v = (rng.normal(size=(2, 96, heads, 8)).astype(np.float32) for heads in (4, 2, 2))
    view = Packed(ids, np.zeros(ids.shape, bool), shared_prefix=prefix, longest=9)
    banded = jax.jit(lambda: view.attend(q, k, v, jnp.int32(0), tiny.on())[0])
    assert "96x96xf32" not in banded.lower().as_text()
    expected = jax.jit(lambda: reference_attention(q, k, v, ids, view.is_context, shared_prefix=prefix))()
    np.testing.assert_allclose(banded(), expected, atol=1e-5)


def below_experts(model, tokens):
    return model.below_experts(tokens, *causal(tokens))[0]


def test_a_pass_in_bfloat16_widens_one_layer_at_a_time(base):
    arch = dataclasses.replace(base.architecture, embed=256, mlp=1024, layers=24)
    model = abstract_decoder(arch, Experts(layer_share=0.1), tiny.on(dtype=jnp.bfloat16))
    compiled = jax.jit(below_experts).lower(model, jnp.zeros((1, 16), int)).compile()
    weights = sum(2 * leaf.size for leaf in jax.tree.leaves(model.lower))
    assert compiled.memory_analysis().temp_size_in_bytes < weights / 4


def test_widening_a_layer_at_a_time_changes_no_value_or_gradient(base, monkeypatch):
    model = load_decoder(base, Experts(layer_share=0.1), tiny.on(dtype=jnp.bfloat16))

    def results():
        def of(model):
            return jnp.square(below_experts(model, jnp.arange(16)[None]).astype(jnp.float32)).sum()

        return jax.tree.leaves(jax.jit(jax.value_and_grad(of))(model))

    ours = results()
    monkeypatch.setattr(OneCPU, "widens_bfloat16", False)
    for own, plain in zip(ours, results(), strict=True):
        own, plain = np.asarray(own, np.float32), np.asarray(plain, np.float32)
        np.testing.assert_allclose(own, plain, atol=0.02 * np.abs(plain).max())
