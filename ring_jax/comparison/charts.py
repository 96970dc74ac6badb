"""The report's charts, as SVG whose text stays text."""

import io
from collections.abc import Mapping, Sequence

import matplotlib as mpl
from matplotlib.figure import Figure

from ring_jax.evaluation.intervals import Estimate

_STYLE: dict = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ring",
    "font.family": "sans-serif",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_OURS, _OTHERS = "#1f6feb", "#9aa4b0"


@mpl.rc_context(_STYLE)
def bars(shares: Mapping[str, Mapping[str, Estimate]], seconds: Mapping[str, float] | None = None) -> str:
    """A panel for each measure, with a bar and its interval for each method. RING stands out."""
    names = [*next(iter(shares.values()))]
    count, colours = len(shares) + bool(seconds), [_OURS if name.lower() == "ring" else _OTHERS for name in names]
    figure = Figure((2.2 + 2.4 * count, 0.9 + 0.3 * len(names)), layout="constrained")
    [panels] = figure.subplots(1, count, sharey=True, squeeze=False)
    for panel, (measure, own) in zip(panels, shares.items(), strict=False):
        values, lows, highs = ([100 * getattr(own[name], x) for name in names] for x in ("value", "low", "high"))
        spans = [[abs(a - b) for a, b in zip(values, ends, strict=True)] for ends in (lows, highs)]
        panel.bar_label(panel.barh(names, values, xerr=spans, color=colours), [f"{x:.1f}" for x in values], padding=3)
        panel.set(title=f"{measure}, %", xlim=(0, 118), xticks=range(0, 101, 25))
    if seconds:
        times = [seconds.get(name, 0) for name in names]
        labels = [f"{x:.2f}" if x else "" for x in times]
        panels[-1].bar_label(panels[-1].barh(names, times, color=colours), labels, padding=3)
        panels[-1].set(title="Seconds to an answer", xlim=(0, 1.3 * max(times)))
    panels[0].invert_yaxis()
    return _svg(figure)


@mpl.rc_context(_STYLE)
def by_layer(curves: Mapping[str, Sequence[float]], label: str) -> str:
    figure = Figure((9, 4), layout="constrained")
    panel = figure.subplots(subplot_kw={"xlabel": "layer", "ylabel": label})
    for number, (name, scores) in enumerate(curves.items()):
        panel.plot(range(1, len(scores) + 1), scores, ("-", "--", ":")[number // 10 % 3], label=name)
    figure.legend(loc="outside right center", frameon=False)
    return _svg(figure)


def _svg(figure: Figure) -> str:
    figure.savefig(text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
