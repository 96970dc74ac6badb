import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from ring_jax.data import examples
from ring_jax.data.batch import Layout
from ring_jax.data.packing import fixed_batches
from ring_jax.model.experts import BASIC, Routed
from ring_jax.training import stages
from ring_jax.training.losses import router_loss
from ring_jax.training.settings import SFT
from tests import tiny


@pytest.mark.parametrize("margin", [0, 6])
def test_the_routers_margin_falls_on_basic_tokens_but_for_the_decision(chat, margin):
    general, search = (examples.exchange(chat, [*chat.opening, 5, 6, 7], [8, 9, 10], route) for route in (BASIC, 2))
    [batch] = fixed_batches([general, examples.route_question(search, BASIC)], Layout(1, 12, tiny.on().mesh, 12))
    log_probs = log_softmax(np.random.default_rng(0).normal(size=(2, 1, 12, 3)), axis=-1)

    labels, handicapped = [0, 0, 0, 0, 0, 0, 0, 2, 2, 2], [0, 1, 3, 4, 5, 6]
    expected = -sum(
        log_softmax(layer[0, i] - [margin * (i in handicapped), 0, 0])[label] / 2
        for layer in log_probs
        for i, label in enumerate(labels)
    )
    routed = Routed(jnp.asarray(log_probs), log_probs.argmax(-1))
    assert router_loss(routed, jax.tree.map(lambda x: x[0], batch), margin) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("basic", [True, False])
def test_sft_takes_its_labels_and_margin_from_its_settings(streams, basic):
    settings = SFT(basic_questions=basic, router_margin=2, general_ratio=0)
    assert stages.objective(settings).loss.margin == 2
    assert (stages.searching(streams, [], settings).items[0]["route"][0] == BASIC) == basic
