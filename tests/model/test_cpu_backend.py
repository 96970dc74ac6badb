"""The forms that a CPU decodes with, and what they cost in memory."""

import gc
import re

import numpy as np
import pytest

from ring_jax.decode.likelihood import logits
from ring_jax.decode.prefill import Prompts
from ring_jax.decode.sampler import Rows, Rules, generate, start
from ring_jax.model.backends import per_layer
from ring_jax.model.config import Experts
from ring_jax.model.experts import NO_ROUTE, Routing
from ring_jax.model.weights import load_decoder
from tests import tiny


@pytest.fixture
def model(base):
    return tiny.perturb(load_decoder(base, Experts(layer_share=0.6), tiny.on()))


def gates(model):
    return model.for_decoding().upper.mlp.gate.get_value()


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("copied", [True, False])
def test_either_form_decodes_as_the_stacked_model_does(model, monkeypatch, copied, rows):
    monkeypatch.setattr(per_layer, "_MOST_BYTES_COPIED", 10**9 * copied)
    assert gates(model).transposed == copied
    assert np.shares_memory(gates(model).matrices[0], model.upper.mlp.gate[...]) != copied
    prompts = [[5 + row, 6, 7] for row in range(rows)]
    for prompt, output in zip(prompts, generate(model, prompts, 8, Rules.of([tiny.VOCAB])), strict=True):
        assert logits(model, prompt + output)[len(prompt) - 1 : -1].argmax(-1).tolist() == output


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
    loops = start.lower(*arguments).compile().as_text().partition("\nENTRY")[0]
    operations = re.findall(rf"= f32\[(?:{shapes})\]\S* ([\w-]+)\(", loops)
    assert "dynamic-update-slice" in operations and "copy" not in operations
