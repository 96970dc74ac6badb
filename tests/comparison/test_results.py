import html.parser
import re

import numpy as np
import pytest

from ring_jax.comparison import stress
from ring_jax.comparison.page import WIDTH, page
from ring_jax.comparison.results import Results, distinct, scored
from ring_jax.comparison.trials import Trial
from ring_jax.corpus.records import Question, Unit
from ring_jax.corpus.store.catalogs import Catalogs
from ring_jax.scoring.intervals import paired_difference
from ring_jax.search.records import Answer, Evidence

MARKUP = '</div><script>alert(1)</script><img src=x onerror="y">'


def results(**texts):
    questions = [Question(f"{MARKUP} {i}?", (answer, MARKUP)) for i, answer in enumerate(("salt", "moss"))]

    def trial(said):
        evidence = Evidence(MARKUP, "salt <script>")
        answers = [Answer(q.question, text, evidence, True, MARKUP) for q, text in zip(questions, said, strict=True)]
        return scored(Trial(answers, {"answer_seconds": 1.5}, {}, [0.1, 0.2]), questions, Catalogs({}), None)

    about = dict.fromkeys(("run", "base", "units", "hardware"), MARKUP)
    return Results(questions, {name: trial(said) for name, said in texts.items()}, {"lora": MARKUP}, about)


def test_figures_are_shares_and_differences_are_from_ring():
    found = results(base=["no", "no"], ring=["blue salt", "moss"]).to_json()["methods"]
    expected = {"has_answer": 1, "exact_match": 0.5, "evidence_recall": 0.5, "has_answer_when_missed": 1}
    assert {key: found["ring"][key] for key in expected} == expected
    assert found["base"]["difference"] == -1
    assert distinct(["x y x", "x y"], 2) == 2 / 3


def test_markup_in_any_text_stays_text():
    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(page(results(ring=[MARKUP, "moss"])))
    assert not {"script", "img"} & set(tags)
    assert tags.count("svg") == 2 and MARKUP in texts


@pytest.mark.parametrize("quickest", [0.004, 0.1, 1, 37])
def test_latencies_in_equal_ratios_are_plotted_evenly(quickest):
    compared = results(**dict.fromkeys(("base", "oracle", "ring"), ("salt", "moss")))
    for power, method in enumerate(compared.methods.values()):
        method.figures["answer_seconds"] = quickest * 10**power
    left, middle, right = sorted(map(float, re.findall(r'<circle cx="(.*?)"', page(compared))))
    assert 0 < left < middle < right < WIDTH and middle == pytest.approx((left + right) / 2, abs=0.1)


@pytest.mark.parametrize("chances", [(0.1, 0.05, 0.85), (0.3, 0.3, 0.4), (0.02, 0, 0.98)])
def test_a_paired_interval_covers_the_true_difference(chances):
    outcomes = np.random.default_rng(0).choice(3, (400, 60), p=chances)
    intervals = [paired_difference((row == 0).tolist(), (row == 1).tolist()) for row in outcomes]
    assert np.mean([one.low <= chances[0] - chances[1] <= one.high for one in intervals]) > 0.92
    assert np.mean([one.high - one.low for one in intervals]) < 0.42


def test_stress_passages_lack_or_contradict_the_answer():
    gold, question = Unit("Quill", "Each weighs 9 tons, not 19.", "q"), Question("How heavy?", ("9",))
    units = [
        gold,
        Unit("Quill", "It burns moss.", "q"),
        Unit("Tarn", "It has 9 drums.", "t"),
        Unit("Orvale", "Salt.", "o"),
    ]
    wrong = stress.unrelated(question, gold, units, 3, np.random.default_rng(0))
    assert [hit.unit for hit in wrong] == [units[3], units[1]]
    altered = stress.contradicted(question, gold, ["salt", "19", "9", r"4\1"])
    assert altered == (Unit("Quill", r"Each weighs 4\1 tons, not 19.", "q"), r"4\1")
    assert stress.contradicted(Question("Is it?", ("yes",)), gold, ["salt"]) is None
