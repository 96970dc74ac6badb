"""Averages with 95% confidence intervals."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Sequence

_Z = statistics.NormalDist().inv_cdf(0.975)


@dataclasses.dataclass(frozen=True)
class Estimate:
    """An average of `count` scores in [0, 1], with its 95% interval."""

    value: float
    low: float
    high: float
    count: int

    def __str__(self) -> str:
        return f"{self.value:.1%} ({100 * self.low:.1f}{' to ' if self.low < 0 else '-'}{100 * self.high:.1f})"


def proportion(flags: Iterable[bool]) -> Estimate:
    """The share of true flags, with Wilson's interval."""
    return mean(float(bool(flag)) for flag in flags)


def paired_difference(ours: Sequence[float], theirs: Sequence[float]) -> Estimate:
    """One mean less another, on the same cases, with Agresti and Min's interval extended to scores in [0, 1]."""
    changes = [float(one) - float(other) for one, other in zip(ours, theirs, strict=True)]
    count, centre = len(changes), sum(changes) / (len(changes) + 2)
    radius = _Z * math.sqrt(sum(change**2 for change in changes) + 1 - (count + 2) * centre**2) / (count + 2)
    return Estimate(sum(changes) / count, max(-1.0, centre - radius), min(1.0, centre + radius), count)


def mean(values: Iterable[float]) -> Estimate:
    """The mean of scores in [0, 1], with Wilson's interval extended to fractional scores.

    The usual mean ± 1.96 standard errors leaves [0, 1], and claims certainty when a few scores happen to be equal.
    Wilson's does neither. Here it takes the scores' own variance, which for zeros and ones is the binomial one.
    """
    scores = [float(value) for value in values]
    if not scores:
        raise ValueError("An estimate needs at least one value.")
    if not all(0 <= score <= 1 for score in scores):
        raise ValueError("Scores must lie between 0 and 1.")
    count, value = len(scores), statistics.fmean(scores)
    weight = _Z**2 / count
    centre = (value + weight / 2) / (1 + weight)
    radius = math.sqrt(weight * statistics.pvariance(scores) + weight**2 / 4) / (1 + weight)
    # At 0 and 1 the bound equals the value, and rounding could put it on either side.
    return Estimate(value, max(0.0, min(value, centre - radius)), min(1.0, max(value, centre + radius)), count)
