import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ring_jax.model.attention import Packed
from ring_jax.model.decoder import causal
from ring_jax.model.expert_parallel import apply_experts
from ring_jax.model.experts import ANY_KNOWLEDGE, BASIC, NO_ROUTE, Routing
from ring_jax.model.weights import load_decoder
from ring_jax.settings.experts import Experts
from tests import tiny

TOKENS = np.random.default_rng(0).integers(tiny.VOCAB, size=(1, 24))
POSITIONS = np.arange(24)[None]


@functools.partial(jax.jit, static_argnames="routing")
def forward(model, tokens, positions=None, view=None, routing=Routing.LEARNED, route=None):
    plain = causal(tokens)
    hidden, routed, _ = model(tokens, plain[0] if positions is None else positions, view or plain[1], routing, route)
    return model.logits(hidden), routed.choice


def close(a, b):
    np.testing.assert_allclose(a, b, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def model(base):
    return tiny.perturb(load_decoder(base, Experts(layer_share=1), tiny.on()))


@pytest.mark.parametrize("routing", [Routing.LEARNED, Routing.KNOWLEDGE])
def test_an_untrained_model_is_the_base_model(base, routing):
    untrained = load_decoder(base, Experts(count=2), tiny.on())
    close(forward(untrained, TOKENS, routing=routing)[0], forward(untrained, TOKENS, routing=Routing.BASIC)[0])


def test_a_route_overrides_the_router_token_by_token(model):
    _, free = forward(model, TOKENS)
    assert 0 < free.mean() < 1
    route = np.where(POSITIONS < 12, NO_ROUTE, POSITIONS % 2)
    _, choice = forward(model, TOKENS, route=route)
    assert (choice[..., :12] == free[..., :12]).all()
    assert (choice[..., 12:] == route[:, 12:]).all()
    for expert, routing in ((BASIC, Routing.BASIC), (1, Routing.KNOWLEDGE)):
        close(forward(model, TOKENS, route=np.full_like(TOKENS, expert))[0], forward(model, TOKENS, routing=routing)[0])


def test_a_held_token_takes_the_likeliest_knowledge_expert_and_does_not_train_the_basic_row(base):
    model, tokens = tiny.perturb(load_decoder(base, Experts(count=3), tiny.on())), jnp.arange(2, 34)[None]

    def total(model):
        hidden, routed, _ = model(tokens, *causal(tokens), route=jnp.full_like(tokens, ANY_KNOWLEDGE))
        return hidden.sum(), routed

    gradients, routed = jax.jit(jax.grad(total, has_aux=True))(model)
    assert np.any(routed.log_probs.argmax(-1) == BASIC)
    np.testing.assert_array_equal(routed.choice, 1 + routed.log_probs[..., 1:].argmax(-1))
    router = gradients.upper.experts.router
    assert jnp.abs(router.basic_row[...]).max() < 1e-4 * jnp.abs(router.knowledge_rows[...]).max()


def test_reciting_uses_the_memory_but_not_the_search_gate(model):
    reset = jax.tree.map(lambda x: x, model)
    reset.upper.experts.search_gate[...] = model.upper.mlp.gate[...][:, None]
    recited, _ = forward(model, TOKENS, routing=Routing.RECITE)
    close(recited, forward(reset, TOKENS, routing=Routing.KNOWLEDGE)[0])
    assert not np.allclose(recited, forward(model, TOKENS, routing=Routing.KNOWLEDGE)[0], atol=1e-2)


def test_the_router_gets_a_gradient_through_its_argmax(model):
    gradients = jax.jit(jax.grad(lambda model: forward(model, TOKENS)[0][..., 0].sum()))(model)
    assert np.abs(gradients.upper.experts.router.knowledge_rows[...]).min(axis=-1).all()


@pytest.mark.parametrize("attention", ["xla", "interpret"])
@pytest.mark.parametrize("sealed", [True, False])
def test_only_the_printed_mask_lets_a_target_reach_earlier_predictions(base, attention, sealed):
    model = load_decoder(base, Experts(), tiny.on(attention=attention))
    view = Packed(np.ones_like(TOKENS), POSITIONS >= 12, sealed)
    changed = np.where(POSITIONS == 8, TOKENS + 1, TOKENS)
    before, after = (forward(model, tokens, view=view)[0][0, :8] for tokens in (TOKENS, changed))
    assert (before == after).all() if sealed else np.abs(before - after).max(axis=-1).min() > 1e-4


def test_sealed_dca_is_causal_attention_with_the_context_first(model):
    dual, _ = forward(model, TOKENS, view=Packed(np.ones_like(TOKENS), POSITIONS >= 9))
    order = np.roll(np.arange(24), -9)
    close(dual[:, order], forward(model, TOKENS[:, order], positions=order[None])[0])


def test_packed_examples_behind_a_shared_prefix_equal_separate_ones(model):
    segments = np.repeat([9, 1, 2], [4, 10, 10])[None]
    view = Packed(segments, np.zeros_like(TOKENS, bool), shared_prefix=4)
    packed, _ = forward(model, TOKENS, positions=np.r_[0:14, 4:14][None], view=view)
    for example in (np.r_[0:14], np.r_[0:4, 14:24]):
        close(packed[:, example], forward(model, TOKENS[:, example])[0])


def test_chunked_log_probs_and_their_gradient_match_the_plain_ones(model):
    rng = np.random.default_rng(1)
    hidden = rng.normal(size=(2, 300, model.arch.embed)).astype(np.float32)
    targets, wanted = rng.integers(tiny.VOCAB, size=(2, 300)), rng.random((2, 300)) < 0.5

    def plain(hidden):
        log_probs = jax.nn.log_softmax(model.logits(hidden) / 0.6)
        return jnp.take_along_axis(log_probs, targets[..., None], -1)[..., 0] * wanted

    def chunked(hidden):
        return model.log_probs(hidden, targets, wanted, 0.6)

    close(jax.jit(chunked)(hidden), jax.jit(plain)(hidden))
    close(*(jax.jit(jax.grad(lambda x, f=f: f(x).sum()))(hidden) for f in (chunked, plain)))


@pytest.mark.parametrize("mesh", [{}, {"expert": 4, "tensor": 2}, {"data": 2, "fsdp": 2, "expert": 2}], ids=str)
def test_no_token_is_dropped_however_uneven_the_routing(mesh):
    rng = np.random.default_rng(2)
    x = rng.normal(size=(8, 5, 6)).astype(np.float32)
    gate, up = rng.normal(size=(2, 3, 6, 4)).astype(np.float32)  # Three experts, so the stack is padded.
    down = rng.normal(size=(3, 4, 6)).astype(np.float32)
    apply = jax.jit(functools.partial(apply_experts, mesh=tiny.on(mesh).mesh))
    for expert in (rng.integers(-1, 3, size=(8, 5)), np.full((8, 5), 2)):
        expected = np.zeros_like(x)
        for at in zip(*np.nonzero(expert >= 0), strict=True):
            gated = x[at] @ gate[expert[at]]
            expected[at] = (gated / (1 + np.exp(-gated)) * (x[at] @ up[expert[at]])) @ down[expert[at]]
        close(apply(x, expert, gate, up, down), expected)
