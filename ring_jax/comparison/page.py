"""A comparison as one HTML page, with no script and nothing to fetch."""

import pathlib

import jinja2

from ring_jax.comparison.methods import METHODS
from ring_jax.comparison.results import Results


def page(results: Results) -> str:
    from ring_jax.comparison import charts  # Matplotlib is part of an extra.

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(pathlib.Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    accuracy = {name: one.estimates["has_answer"] for name, one in results.methods.items()}
    curves = {name: one.trial.layers for name, one in results.methods.items() if one.trial.layers}
    return template.render(
        results=results,
        chart=charts.bars({"HasAnswer": accuracy}, results.answer_seconds),
        layers=curves and charts.by_layer(curves, "Jensen-Shannon divergence"),
        embeds=any(METHODS[name].embeds for name in results.methods),
        descriptions={name: rival.description for name, rival in METHODS.items()},
    )
