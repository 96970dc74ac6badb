import dataclasses
import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ring_jax.corpus.records import Triple, Unit
from ring_jax.corpus.text import markup
from ring_jax.evaluation.judges import match_judge
from ring_jax.training import gspo, rewards


def test_advantages_are_standardised_within_each_group():
    given = np.array([[1.0, 3.0, 3.0, 1.0], [2.0, 2.0, 2.0, 2.0], [0.0, np.nan, 4.0, np.nan], [np.nan] * 4])
    assert gspo.group_advantages(given).tolist() == [[-1, 1, 1, -1], [0] * 4, [-1, 0, 1, 0], [0] * 4]


def test_a_case_worked_by_hand():
    """Three responses in one row, with ratios sqrt(1.1 * 1.1) = 1.1, 1.5 and sqrt(0.5 * 0.5) = 0.5, clipped to 20%."""
    segments = np.array([[1, 1, 1, 2, 3, 3, 0]])
    weights = np.array([[0, 1 / 2, 1 / 2, 1, 1 / 2, 1 / 2, 0]]) / 3
    change = np.log([[9, 1.1, 1.1, 1.5, 0.5, 0.5, 9]])
    advantages = np.array([[2, 2, 2, 1, 1, 1, 0]])

    def objective(log_probs):
        ratios = gspo.sequence_ratios(log_probs, np.zeros_like(change), segments, weights > 0)
        return (weights * gspo.clipped_objective(ratios, advantages, 0.2, 0.2)).sum()

    value, gradient = jax.value_and_grad(objective)(change)
    # The second is clipped to 1.2 and has no gradient. The third is below the range, where the minimum keeps it.
    assert value == pytest.approx((1.1 * 2 + 1.2 * 1 + 0.5 * 1) / 3)
    np.testing.assert_allclose(gradient[0], np.array([0, 1.1, 1.1, 0, 0.25, 0.25, 0]) / 3, atol=1e-6)


GOLD = Unit("Orvale", "Orvale mines blue salt. Its ferry leaves at dawn.")
TRIPLE = Triple("What is mined?", "blue salt", "Orvale mines blue salt.", 0, "user")


def reward(unit, answer, judge=match_judge):
    text = markup.LEAD_IN + markup.retrieval_block(unit) + markup.answer_block(answer)
    return rewards.score([rewards.Rollout(TRIPLE, GOLD, text)], rewards.RewardWeights(), judge)[0]


def test_a_perfect_response_earns_every_reward():
    assert reward(GOLD, "Blue salt")["total"] == pytest.approx(0.1 + 1 + 0.8 + 0.8 + 1)


def test_partial_recall_earns_its_longest_common_substring():
    scores = reward(Unit("Orv", "Its ferry leaves"), "dawn")
    assert scores == pytest.approx(
        {"format": 1, "title": 0.5, "content": 16 / 49, "exact": 0, "answer": 0, "total": 0.1 + 0.8 * (0.5 + 16 / 49)}
    )


def test_padding_or_repeating_the_passage_gains_nothing():
    assert math.isclose(reward(dataclasses.replace(GOLD, content=GOLD.content * 2), "x")["content"], 0.5)
    assert reward(GOLD, GOLD.content)["answer"] == 0


def test_a_response_with_no_search_earns_nothing():
    assert (
        rewards.score([rewards.Rollout(TRIPLE, GOLD, "blue salt")], rewards.RewardWeights(), match_judge)[0]["total"]
        == 0
    )


def test_a_failed_judge_call_is_not_a_wrong_answer():
    assert reward(GOLD, "blue salt", judge=lambda cases: [None]) is None


@given(*[st.text("Orvale mines blue salt.<>", max_size=40)] * 3)
def test_no_response_earns_more_than_the_gold_one(title, content, answer):
    scores, best = reward(Unit(title, content), answer), reward(GOLD, TRIPLE.answer)
    assert all(0 <= scores[name] <= best[name] for name in best)
    assert (scores["content"] == 1) == (content == GOLD.content)
