import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from ring_jax.data import examples
from ring_jax.data.batch import Layout
from ring_jax.data.packing import fixed_batches
from ring_jax.model.experts import BASIC, Routed
from ring_jax.settings.training import SFT
from ring_jax.training import paper_stages
from ring_jax.training.losses import SupervisedLoss, router_loss
from tests import tiny


@pytest.mark.parametrize(("margin", "decision"), [(0, 0), (6, 2)])
def test_the_routers_margins_fall_on_basic_tokens_alone(chat, margin, decision):
    general, search = (examples.exchange(chat, [*chat.opening, 5, 6, 7], [8, 9, 10], route) for route in (BASIC, 2))
    [batch] = fixed_batches([general, examples.route_question(search, BASIC)], Layout(1, 12, tiny.on().mesh, 12))
    log_probs = log_softmax(np.random.default_rng(0).normal(size=(2, 1, 12, 3)), axis=-1)

    labels, handicaps = [0] * 7 + [2] * 3, [margin] * 2 + [decision] + [margin] * 4 + [0] * 3
    expected = -sum(
        log_softmax(layer[0, i] - [handicaps[i], 0, 0])[label] / 2
        for layer in log_probs
        for i, label in enumerate(labels)
    )
    routed = Routed(jnp.asarray(log_probs), log_probs.argmax(-1), None)
    assert router_loss(routed, jax.tree.map(lambda x: x[0], batch), margin, decision) == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize("basic", [True, False])
def test_sft_takes_its_labels_and_margin_from_its_settings(streams, basic):
    settings = SFT(basic_questions=basic, router_margin=2, decision_margin=3, general_ratio=0)
    assert paper_stages.objective(settings).loss == SupervisedLoss(1, margin=2, decision_margin=3)
    assert (paper_stages.searching(streams, [], settings).items[0]["route"][0] == BASIC) == basic
