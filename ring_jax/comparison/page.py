"""A comparison as one HTML page, with no script and nothing to fetch."""

import pathlib

import jinja2

from ring_jax.comparison import charts
from ring_jax.comparison.methods import METHODS
from ring_jax.comparison.results import Results

# With no script, the first chart is laid out twice, and the style sheet shows the one that fits the screen.
SIZES = {"wide": (780, 380), "narrow": (280, 420)}


def page(results: Results) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(pathlib.Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    hues = {name: round(137.5 * i) % 360 for i, name in enumerate(METHODS)}  # The golden angle keeps neighbours apart.
    accuracy = {name: one.estimates["has_answer"] for name, one in results.methods.items()}
    curves = {name: one.trial.layers for name, one in results.methods.items() if one.trial.layers}
    seconds = results.answer_seconds
    return template.render(
        results=results,
        latency={name: charts.against_time(accuracy, seconds, *size) for name, size in SIZES.items() if seconds},
        layers=curves and charts.by_layer(curves, *SIZES["wide"]),
        embeds=any(METHODS[name].embeds for name in results.methods),
        descriptions={name: rival.description for name, rival in METHODS.items()},
        hues=hues,
    )
