from unittest import mock

import numpy as np
import pytest

from ring_jax.corpus.text import markup
from ring_jax.data.batch import Layout
from ring_jax.evaluation.judges import match_judge
from ring_jax.model.decoder import causal
from ring_jax.model.experts import NO_ROUTE, Routing
from ring_jax.model.weights import load_decoder
from ring_jax.settings.experts import Experts
from ring_jax.settings.training import RL
from ring_jax.training import rewards, rollouts
from tests import tiny


@pytest.fixture(scope="module")
def model(base):
    return tiny.perturb(load_decoder(base, Experts(), tiny.on()))


@pytest.fixture
def draw(model, streams, monkeypatch):
    """One group of two: a response that searches and one that does not. Each draw takes the next pair of rewards."""
    responses = [[*streams.chat.encode(markup.LEAD_IN), *range(20, 30)], list(range(20, 40))]

    def run(*totals, **settings):
        pairs = iter(totals)
        monkeypatch.setattr(rollouts, "generate", mock.Mock(return_value=responses))
        monkeypatch.setattr(rewards, "score", lambda *_: [{"total": total} for total in next(pairs)])
        source = rollouts.Rollouts(
            streams, Layout(2, 128, tiny.on().mesh, 256), RL(group=2, minibatches=1, **settings), match_judge, 32
        )
        return source.draw(model)[0][0]

    return run


def advantages(batch):
    return np.asarray(batch.advantages)[0, :, 0].tolist()


def test_a_group_that_varies_too_little_is_drawn_again_or_gives_no_gradient(draw):
    assert advantages(draw((0.1, 0.2))) == [-1, 1]
    assert advantages(draw((0.1, 0.2), min_spread=1)) == [0, 0]
    assert advantages(draw((0.1, 0.2), (2, 0), min_spread=1, draws=3)) == [1, -1]


def test_the_update_holds_the_route_where_the_sampler_does(draw, model, chat):
    free = draw((0, 1), hold_route=False)
    assert not rollouts.generate.call_args.args[3].hold_after.size
    held = draw((0, 1))
    assert rollouts.generate.call_args.args[3].hold_after.tolist() == chat.encode(markup.LEAD_IN)
    np.testing.assert_allclose(held.old_log_probs[0, 1], free.old_log_probs[0, 1], atol=1e-5)

    tokens, wanted = held.tokens[0, :1], held.weights[0, :1] > 0
    last_of_lead_in = int(wanted.argmax()) + len(chat.encode(markup.LEAD_IN))
    assert tokens[0, last_of_lead_in] == chat.encode(markup.LEAD_IN)[-1]
    route = np.where(np.arange(128) < last_of_lead_in, NO_ROUTE, 1)[None]
    expected = model.log_probs(model(tokens, *causal(tokens), Routing.LEARNED, route)[0], held.targets[0, :1], wanted)
    np.testing.assert_allclose(held.old_log_probs[0, :1], expected, atol=1e-4)
    assert not np.allclose(free.old_log_probs[0, :1], expected, atol=1e-4)
