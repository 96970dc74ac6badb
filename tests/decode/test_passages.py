"""transformers is the oracle, with the adapter merged into its weights after the passage has been run."""

import copy

import numpy as np
import pytest
import scipy.special
import torch

from ring_jax.data.trees import Branch, Leaf, Trees
from ring_jax.decode import passages
from ring_jax.decode.prefill import Prompts
from ring_jax.decode.sampler import Rules
from ring_jax.model.adapter import Adapter
from ring_jax.model.base import Base
from ring_jax.model.experts import Routing
from ring_jax.model.weights import load_decoder
from ring_jax.settings.experts import Experts
from ring_jax.training.answering import forward
from tests import families, tiny

RNG = np.random.default_rng(0)
PASSAGES, PROMPTS = ([RNG.integers(2, tiny.VOCAB, n).tolist() for n in lengths] for lengths in ((9, 21), (5, 3, 8)))


@pytest.fixture(scope="module", params=["qwen3", "gemma3"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    theirs, base = families.write(folder, families.config_of(request.param)), Base.find(folder)
    ours = load_decoder(base, Experts(layer_share=0.5), tiny.on())
    empty, adapted = Adapter(ours.arch, 4, ours.execution.mesh), copy.deepcopy(theirs)
    factors = {name: RNG.normal(0, 0.1, x.get_value().shape).astype(np.float32) for name, x in empty.by_name().items()}
    for name in (name.removesuffix("_a") for name in factors if name.endswith("_a")):
        for layer, change in enumerate(factors[f"{name}_a"] @ factors[f"{name}_b"]):
            adapted.get_parameter(base.family.tensors[name].format(layer)).add_(2 * torch.tensor(change.T))
    ours.adapter = empty.holding(factors, ours.execution.mesh)

    def oracle(passage, rest):
        cache = theirs(torch.tensor([passage]), use_cache=True).past_key_values
        return families.logits_of(adapted, rest, past_key_values=cache)

    return ours, oracle


def test_the_adapter_acts_on_the_question_and_the_passage_is_run_once(pair):
    (ours, oracle), rows = pair, [0, 1, 1]
    prefix, markers = passages.encode(ours.adapted(None), PASSAGES, rows, 32), np.arange(tiny.VOCAB)
    logits = passages.ask(
        ours.adapted(ours.adapter), prefix, Prompts.of(PROMPTS, 3, 8, ours.execution.mesh), markers, 4
    )[1]
    expected = [oracle(PASSAGES[row], prompt)[-1] for row, prompt in zip(rows, PROMPTS, strict=True)]
    np.testing.assert_allclose(logits, expected, atol=2e-4)


def test_a_response_comes_with_its_probability_after_the_first_token(pair):
    (ours, oracle), rules = pair, Rules.of([tiny.VOCAB], routing=Routing.BASIC)
    prefix, adapted = passages.encode(ours.adapted(None), PASSAGES, [1], 32), ours.adapted(ours.adapter)
    filled = passages.ask(adapted, prefix, Prompts.of(PROMPTS[:1], 1, 8, ours.execution.mesh), np.arange(2), 4)[0]
    [(tokens, chance)] = passages.respond(adapted, filled, [0], [7], 4, rules, -1)
    log_probs = scipy.special.log_softmax(oracle(PASSAGES[1], [*PROMPTS[0], *tokens])[-4:-1], axis=-1)
    assert (tokens[0], tokens[1:]) == (7, log_probs.argmax(-1).tolist())
    assert np.log(chance) == pytest.approx(log_probs.max(-1).sum(), abs=1e-3)


def test_responses_that_share_a_row_are_scored_as_if_each_stood_alone(pair):
    (ours, oracle), responses = pair, [[7, 8, 9], [10, 11]]
    branches = [Branch(prompt, [Leaf(one, [1.0] * len(one)) for one in responses]) for prompt in PROMPTS[:2]]
    trees = Trees.of(passages.encode(ours.adapted(None), PASSAGES, [1], 32), [branches], 32, ours.execution.mesh)
    scored = np.asarray(ours.logits(forward(ours, trees)))[np.asarray(trees.weights) > 0]
    alone = [oracle(PASSAGES[1], [*prompt, *one])[len(prompt) - 1 : -1] for prompt in PROMPTS[:2] for one in responses]
    np.testing.assert_allclose(scored, np.concatenate(alone), atol=2e-4)
