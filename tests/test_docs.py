import re

import pytest

from benchmarks.figures import ROOT, Figure, filled
from benchmarks.figures.chart import chart

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_figures_are_the_recorded_ones_and_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    assert filled(text) == text, "Run python -m benchmarks.figures"
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], (
            anchor
        )


def test_the_chart_is_of_the_recorded_figures():
    """Each version of Matplotlib lays it out a little differently, so only the words and numbers are compared."""
    kept, drawn = (
        re.findall(r">([^<>]+)</text>", x) for x in ((ROOT / "docs/results.svg").read_text("utf-8"), chart())
    )
    assert kept == drawn != []


def test_a_benchmarks_output_becomes_tables():
    figure = Figure.parse("Ready.\n| | F1 |\n| --- | --- |\n| ring | 5% |\nLost: a share: 2%\n", [], "")
    assert figure.tables == [[["", "F1"], ["ring", "5%"]], [["measure", ""], ["Lost: a share", "2%"]]]
