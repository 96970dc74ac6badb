import numpy as np
import pytest
import torch
import transformers

from ring_jax.decode.watching import Tree, watch
from ring_jax.model.config import Experts
from ring_jax.model.weights import load_decoder
from tests import tiny


@pytest.mark.parametrize("mesh", [None, {"fsdp": 2, "expert": 2, "tensor": 2}], ids=str)
def test_trees_in_shared_rows_show_what_transformers_shows_of_each_branch_alone(base, mesh):
    rng = np.random.default_rng(0)

    def tokens(count):
        return rng.integers(tiny.VOCAB, size=count).tolist()

    # Two share a row, the third has more branches than a row takes, and the last is longer than a row.
    sizes = [(9, 2), (30, 3), (5, 35), (400, 1)]
    trees = [Tree(tokens(trunk), [tokens(rng.integers(2, 7)) for _ in range(count)]) for trunk, count in sizes]
    model = tiny.perturb(load_decoder(base, Experts(2, layer_share=0.3), tiny.on(mesh)))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base.folder, attn_implementation="eager")
    pairs = [(tree.trunk, branch) for tree in trees for branch in tree.branches]
    for (trunk, branch), seen in zip(pairs, watch(model, trees), strict=True):
        with torch.no_grad():
            out = theirs(torch.tensor([trunk + branch]), output_attentions=True, output_hidden_states=True)
        size, log_probs = len(trunk), out.logits[0].log_softmax(-1).numpy()
        attention = torch.cat(out.attentions, dim=1)[0, :, size:, :size].numpy()
        looks = np.log(np.concatenate([attention.mean(1), attention[:, -1]]).T + 1e-4)
        states = out.hidden_states[model.experts.layers(model.arch).start][0].numpy()
        states = states / np.sqrt(np.mean(states**2, axis=-1, keepdims=True))
        np.testing.assert_allclose(seen.looks, looks - looks.mean(0), atol=1e-2)
        np.testing.assert_allclose([*seen.states, seen.query], states[[*range(size), -1]], atol=1e-2)
        np.testing.assert_allclose(seen.next_up, log_probs[-1, trunk], atol=1e-3)
        np.testing.assert_allclose(seen.log_probs, log_probs[size + np.arange(len(branch) - 1), branch[1:]], atol=1e-3)
