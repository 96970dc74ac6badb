"""Adapters, a head that trains, and the layer scores, against transformers."""

import copy

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from jax.flatten_util import ravel_pytree

from ring_jax.comparison.layers import knowledge_scores
from ring_jax.comparison.parts import adapters, translator, tuning
from ring_jax.comparison.parts.indexes import Hit
from ring_jax.comparison.parts.parametric import Adapting, exchanges
from ring_jax.comparison.parts.readers import Trace
from ring_jax.comparison.settings import Translation, Tuning
from ring_jax.corpus.records import Triple, Unit
from ring_jax.data.batch import Layout
from ring_jax.model.decoder import causal
from ring_jax.model.experts import Routing
from tests import tiny

UNITS = [Unit(*item) for item in tiny.DOCUMENTS.items()]


@pytest.fixture(scope="module")
def of_unit(reader):
    rng, like = np.random.default_rng(0), adapters.initial(reader.model, adapters.MLP, 2, 0)
    return {unit: jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape).astype(np.float32), like) for unit in UNITS}


def updates(factors):
    return {name: np.asarray(a @ b) for name, (a, b) in factors.items()}


def test_each_row_decodes_as_a_model_with_its_passages_updates_added(reader, peer, of_unit):
    found, prompt = [[Hit(unit) for unit in some] for some in (UNITS[:3], UNITS[3:], [])], reader.chat.prompt("What?")
    expected = []
    for hits in found:
        merged = copy.deepcopy(peer)
        for name, update in (item for hit in hits for item in updates(of_unit[hit.unit]).items()):
            for layer, own in zip(merged.model.layers, update, strict=True):
                layer.get_submodule(f"{name}_proj").weight += 4 * torch.tensor(own.T)
        output = merged.generate(torch.tensor([prompt]), max_new_tokens=6, eos_token_id=list(reader.chat.stop_ids))
        expected.append(reader.chat.decode(output[0, len(prompt) :].tolist()).strip())
    adapting = Adapting(reader, lambda units: [of_unit[unit] for unit in units], adapters.summed, 4.0, False)
    assert [answer.answer for answer in adapting.read(["What?"] * 3, found)] == expected
    assert len(set(expected)) == 3


def test_the_cosine_is_of_the_whole_updates(of_unit):
    one, other = (np.concatenate([x.ravel() for x in updates(of_unit[unit]).values()]) for unit in UNITS[:2])
    expected = one @ other / np.linalg.norm(one) / np.linalg.norm(other)
    assert adapters.mean_cosine([of_unit[unit] for unit in UNITS[:2]]) == pytest.approx(expected, abs=1e-5)


def test_a_passage_has_five_sequences():
    made = exchanges(UNITS[0], "Reworded.", [Triple(f"Q{i}?", f"A{i}", "", 0, "probe") for i in range(3)])
    shown = [("blue salt" in prompt, "Reworded." in prompt, answer) for prompt, answer in made]
    assert shown == [(1, 0, "A0"), (0, 1, "A0"), (1, 0, "A1"), (0, 1, "A1"), (0, 0, "A2")]


@pytest.mark.parametrize("width", [None, 2])
def test_a_solved_translator_writes_the_best_approximation_of_its_width(of_unit, width):
    states, teachers = np.random.default_rng(0).normal(3, 1, (len(UNITS), 16)), [*of_unit.values()]
    network = translator.Solved.of(states, teachers, width)
    wanted, found = (np.stack([ravel_pytree(one)[0] for one in some]) for some in (teachers, map(network, states)))
    u, s, v = np.linalg.svd(wanted - wanted.mean(0), full_matrices=False)
    np.testing.assert_allclose(found, wanted.mean(0) + (u * s)[:, :width] @ v[:width], atol=1e-5)


@pytest.mark.parametrize("name", ["epochs", "learning_rate", "mse_weight", "kl_weight", "scaled"])
def test_any_setting_of_the_papers_translator_has_it_trained(name):
    assert Translation(width=2, passages=3).solved and not Translation(**{name: 0}).solved


def test_timing_a_step_leaves_the_model_as_it_was(reader):
    model, trains = tuning.trainable_copy(reader.model, 2, 4, 0)
    before = jax.tree.map(np.array, nnx.state(model, trains))
    assert tuning.pace(model, trains, Layout(1, 16, model.execution.mesh, 16)).step > 0
    jax.tree.map(np.testing.assert_array_equal, nnx.state(model, trains), before)


def test_full_tuning_has_transformers_gradients_for_the_head_and_the_embedding(reader, peer):
    tokens = np.arange(5, 25)[None]
    model, trains = tuning.trainable_copy(reader.model, None, 0, 0)
    graph, params, frozen = nnx.split(model, trains, ...)

    def loss(params):
        model = nnx.merge(graph, params, frozen)
        hidden = model(tokens, *causal(tokens), Routing.BASIC)[0]
        return -model.log_probs(hidden, np.roll(tokens, -1), np.arange(20)[None] < 19).sum() / 19

    found = jax.jit(jax.grad(loss))(params)
    peer.requires_grad_(True)(torch.tensor(tokens), labels=torch.tensor(tokens)).loss.backward()
    np.testing.assert_allclose(found["head"][...], peer.lm_head.weight.grad, atol=1e-5)
    np.testing.assert_allclose(found["embedding"][...], peer.model.embed_tokens.weight.grad, atol=1e-5)


def test_the_knowledge_score_matches_hooks_in_transformers(reader, peer):
    prompt, response, states = list(range(5, 15)), [20, 21, 22], []
    for layer in peer.model.layers:
        layer.post_attention_layernorm.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
        layer.register_forward_hook(lambda _, __, output: states.append(output))
    peer(torch.tensor([prompt + response]))
    probs = peer.lm_head(peer.model.norm(torch.cat(states)[:, 9:12])).softmax(-1).reshape(3, 2, 3, -1)
    expected = (probs * (probs / probs.mean(1, keepdim=True)).log()).sum(-1).mean((1, 2))
    np.testing.assert_allclose(knowledge_scores([Trace(reader.model, prompt, response)], 0), expected, atol=1e-5)


@pytest.mark.parametrize("low_rank", [False, True])
def test_a_tuning_rate_falls_with_width_unless_it_is_bound(low_rank):
    narrow, measured, wide = (Tuning().rate(embed, low_rank=low_rank) for embed in (64, 576, 4 * 576))
    assert narrow == measured == 4 * wide
    assert Tuning(full_learning_rate=0, lora_learning_rate=3).rate(4096, low_rank=low_rank) == 3 * low_rank
