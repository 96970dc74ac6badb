"""The forms that a GPU uses, with its kernels interpreted, against the plain ones."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from ring_jax.decode.sampler import Rules, generate
from ring_jax.model.decoder import causal
from ring_jax.model.experts import Routing
from ring_jax.model.weights import load_decoder, named
from ring_jax.settings.experts import Experts
from ring_jax.settings.training import LEARNED
from tests import tiny

TOKENS = np.random.default_rng(0).integers(tiny.VOCAB, size=(4, 66))  # Enough to be sorted.
ROUTES = np.repeat([[2], [1], [3], [2]], 66, axis=1)


def model_on(base, experts, mesh=None, layer_share=0.6, **options):
    return tiny.perturb(load_decoder(base, Experts(experts, layer_share), tiny.on(mesh, **options)))


@pytest.mark.parametrize(
    ("routing", "experts", "mesh"),
    [(Routing.LEARNED, 3, None), (Routing.RECITE_BY_ROW, 3, {"expert": 2, "tensor": 2})],
    ids=["the paper's", "addressed"],
)
def test_gradients_are_those_of_the_plain_forms(base, routing, experts, mesh):
    def gradients(model):
        graph, params, frozen = nnx.split(model, named(*LEARNED), ...)
        route = None if routing is Routing.LEARNED else ROUTES

        def loss(params, frozen):
            return jnp.sin(nnx.merge(graph, params, frozen)(TOKENS, *causal(TOKENS), routing, route)[0]).mean()

        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(jax.jit(jax.grad(loss))(params, frozen))])

    expected = gradients(model_on(base, experts, None, 1.0))
    ours = gradients(model_on(base, experts, mesh, 1.0, attention="interpret_gpu"))
    assert np.linalg.norm(ours - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize(("routing", "experts"), [(Routing.LEARNED, 1), (Routing.RECITE, 3)])
def test_decoding_from_the_stacks_writes_the_same_tokens(base, routing, experts):
    def written(model):
        routes = None if routing is Routing.LEARNED else ROUTES[:, :1].tolist()
        return generate(model, TOKENS[:, :3].tolist(), 6, Rules.of([tiny.VOCAB], routing=routing), routes=routes)

    assert written(model_on(base, experts, attention="interpret_gpu")) == written(model_on(base, experts))


def test_decoding_gets_one_copy_in_bfloat16_until_the_weights_change(base):
    model = model_on(base, 2, attention="interpret_gpu", dtype=jnp.bfloat16)

    def memory(model):
        return model.for_decoding().upper.experts.memory_up.get_value().stack

    first = memory(model)
    assert first.dtype == jnp.bfloat16 and first is memory(model) is memory(model.for_decoding())
    model.upper.experts.memory_up[...] *= 2
    gc.collect()
    np.testing.assert_array_equal(memory(model), 2 * first)
    assert len(model.execution.kept) == 3
