import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ring_jax.evaluation.intervals import Estimate, mean, proportion


@pytest.mark.parametrize(("hits", "count"), [(0, 20), (1, 29), (81, 263), (12, 12)])
def test_the_bounds_of_a_proportion_solve_wilsons_equation(hits, count):
    estimate = proportion([True] * hits + [False] * (count - hits))
    assert (estimate.value, estimate.count) == (hits / count, count)
    assert estimate.low < estimate.high
    for bound in (estimate.low, estimate.high):
        assert (estimate.value - bound) ** 2 == pytest.approx(1.959964**2 * bound * (1 - bound) / count, abs=1e-7)


@given(st.lists(st.floats(0, 1), min_size=1))
def test_an_interval_holds_its_value_and_is_never_a_point(values):
    estimate = mean(values)
    assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1
    assert estimate.low < estimate.high


def test_the_interval_of_a_mean_covers_the_truth_about_95_times_in_100():
    generator = random.Random(0)
    estimates = [mean(generator.choices([0, 0.5, 1], [7, 2, 1], k=60)) for _ in range(1000)]
    assert 930 <= sum(estimate.low <= 0.2 <= estimate.high for estimate in estimates) <= 990


@pytest.mark.parametrize(("average", "values"), [(proportion, []), (mean, []), (mean, [1.5]), (mean, [float("nan")])])
def test_no_values_or_values_out_of_range_are_refused(average, values):
    with pytest.raises(ValueError, match=r"at least one|between 0 and 1"):
        average(values)


def test_an_estimate_prints_as_percentages():
    assert str(Estimate(0.522, 0.42, 0.622, 90)) == "52.2% (42.0-62.2)"
