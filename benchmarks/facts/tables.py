"""Markdown tables of results."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

from benchmarks.facts.arms import UNITS
from benchmarks.facts.measuring import Result
from benchmarks.facts.studies import CAPACITIES

Column = Callable[[Result], float | None]

_ABLATIONS = {
    "ring": "RING",
    "no_search_reward": "no search reward",
    "no_rl": "no RL",
    "dense": "no RL, dense",
    "no_separate_gate": "no RL, no separate gate",
    "causal_only": "no RL, causal only",
    "printed_mask": "no RL, printed mask",
}
_AFTER_SFT = {"no_rl": "SFT", "ring": "SFT, then RL", "more_sft": "SFT, longer by RL's time"}


def spread(values: Sequence[float | None]) -> str:
    """The mean and the sample standard deviation."""
    known = [value for value in values if value is not None]
    if not known:
        return "–"
    return f"{statistics.fmean(known):.1f}" + (f" ± {statistics.stdev(known):.1f}" if len(known) > 1 else "")


def _percent(name: str) -> Column:
    return lambda result: None if result.get(name) is None else 100 * result[name]


def _change_from(arm: str, results: Sequence[Result]) -> Column:
    """Paired by seed, since worlds differ in how hard they are."""
    reference = {result["seed"]: result["accuracy"] for result in results if result["arm"] == arm}

    def change(result: Result) -> float | None:
        comparable = result["arm"] != arm and result["seed"] in reference
        return 100 * (result["accuracy"] - reference[result["seed"]]) if comparable else None

    return change


def _seconds_after_cpt(result: Result) -> float:
    return result["seconds"]["sft"] + result["seconds"]["rl"]


def _table(heading: str, rows: Mapping[str, str], columns: Mapping[str, Column], results: Sequence[Result]) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    lines = [line([heading, "seeds", *columns]), line(["---"] + ["---:"] * (1 + len(columns)))]
    for arm, label in rows.items():
        if its := [result for result in results if result["arm"] == arm]:
            lines.append(line([label, str(len(its)), *(spread([*map(column, its)]) for column in columns.values())]))
    return "\n".join(lines)


def tables(study: str, results: Sequence[Result]) -> dict[str, str]:
    """By title."""
    accuracy, recall, wide = _percent("accuracy"), _percent("recall"), _percent("wide")
    after_sft = {
        "accuracy": accuracy,
        "change from SFT": _change_from("no_rl", results),
        "training questions": _percent("trained"),
        "seconds in SFT and RL": _seconds_after_cpt,
    }
    if study == "tuning":
        arms = {result["arm"]: result["arm"] for result in results}
        return {"Tuning": _table("arm", arms, after_sft | {"right unit": recall, "wide search": wide}, results)}
    ablations = {
        "accuracy": accuracy,
        "change from no RL": _change_from("no_rl", results),
        "right unit": recall,
        "accuracy, wide search": wide,
    }
    kinds = {
        f"{facts}, {direction}": _percent(f"{facts}_{direction}")
        for facts in ("taught", "untaught")
        for direction in ("forward", "reverse")
    }
    sizes = {"no_rl" if units == UNITS else f"units_{units}": f"{units:,}" for units in sorted({*CAPACITIES, UNITS})}
    capacity = {
        "accuracy": accuracy,
        "right unit": recall,
        "training questions": _percent("trained"),
        "accuracy, wide search": wide,
    }
    base = {"closed book": _percent("closed_book"), "given the right unit": _percent("open_book")}
    return {
        "The base model": _table("model", {"no_rl": "base"}, base, results),
        "Ablations": _table("arm", _ABLATIONS, ablations, results),
        "By kind of question": _table("arm", _ABLATIONS, kinds, results),
        "RL against more SFT": _table("training after CPT", _AFTER_SFT, after_sft, results),
        "Capacity": _table("units", sizes, capacity, results),
    }
