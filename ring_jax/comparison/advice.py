"""One sentence on which method to choose. It claims no more than the paired intervals show."""

from collections.abc import Mapping, Sequence

from ring_jax.evaluation.intervals import Estimate, paired_difference, proportion

_WIDEST = 0.3
"""An interval wider than this shows that there were too few questions, and not that two methods are alike."""
_CLEARLY_QUICKER = 1.5
"""A time is the median of a few questions, so a smaller ratio may be noise."""


def advice(right: Mapping[str, Sequence[bool]], seconds: Mapping[str, float]) -> str:
    """`right` has each method's HasAnswer, by question, and `seconds` its time for an answer, where that is known."""
    if not right:
        return "There is nothing to choose from: no method that could be put to use has finished."
    best, *others = sorted(right, key=lambda name: (-sum(right[name]), seconds.get(name, 0)))
    if not others:
        return f"There is nothing to set {best} against, whose HasAnswer is {proportion(right[best])}."
    if not any(right[best]):
        return "There is nothing to choose by: no method's response held a right answer."
    leads = {name: paired_difference(right[best], right[name]) for name in others}
    close = [name for name in others if leads[name].low <= 0]
    highest, timed = f"the highest HasAnswer, {proportion(right[best]).value:.0%}", seconds.keys() >= right.keys()

    def lead(name: str) -> str:
        return f"lead over {name}, {_points(leads[name])},"

    if not close:
        cost = f", and it takes {_time(seconds[best])} an answer against {_time(seconds[others[0]])}" if timed else ""
        return f"Choose {best}: it has {highest}, its {lead(others[0])} is beyond noise{cost}."
    if vague := [name for name in close if leads[name].high - leads[name].low > _WIDEST]:
        return f"Ask more questions before you choose: {best} has {highest}, but its {lead(vague[0])} is too uncertain."
    if not timed:
        return f"Choose by cost among {_listed([best, *close])}: {best} has {highest}, but the others are within noise."
    most = min(_CLEARLY_QUICKER * min(map(seconds.__getitem__, close)), seconds[best] / _CLEARLY_QUICKER)
    # As the others are in order, this is the most accurate of those that are about as quick as the quickest.
    quick = next((name for name in close if seconds[name] <= most), None)
    if quick is None:
        return (
            f"Choose {best}, though it is no clear winner: it has {highest}, at {_time(seconds[best])} an answer, "
            f"and {_listed(close)} {'are' if close[1:] else 'is'} within noise of that but not clearly quicker."
        )
    return (
        f"Choose {quick} if time matters: it takes {_time(seconds[quick])} an answer against {_time(seconds[best])} "
        f"for {best}, which has {highest}, but leads it only within noise, by {_points(leads[quick])}."
    )


def _points(lead: Estimate) -> str:
    return f"{100 * lead.value:.1f} points ({100 * lead.low:.1f} to {100 * lead.high:.1f})"


def _time(seconds: float) -> str:
    return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"


def _listed(names: Sequence[str]) -> str:
    *first, last = names if len(names) <= 4 else [*names[:3], f"{len(names) - 3} others"]
    return f"{', '.join(first)} and {last}" if first else last
