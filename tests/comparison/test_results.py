import html.parser
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from ring_jax.answering.records import Answer, Evidence
from ring_jax.comparison import charts, stress
from ring_jax.comparison.advice import advice
from ring_jax.comparison.methods import methods_named
from ring_jax.comparison.page import page
from ring_jax.comparison.results import Results, distinct, scored
from ring_jax.comparison.trials import Trial
from ring_jax.corpus.records import Question, Unit
from ring_jax.corpus.store.catalogs import Catalogs
from ring_jax.evaluation.intervals import paired_difference, proportion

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
    assert (found["base"]["difference"], found["base"]["evidence_recall_difference"]) == (-1, 0)
    assert found["base"]["f1_difference"] == pytest.approx(-(2 / 3 + 1) / 2) and "f1_difference" not in found["ring"]
    assert distinct(["x y x", "x y"], 2) == 2 / 3


def test_markup_in_any_text_stays_text():
    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(page(results(ring=[MARKUP, "moss"])))
    assert not {"script", "img"} & set(tags)
    assert tags.count("svg") == 2 and MARKUP in texts


def test_the_chart_has_each_methods_share_and_time():
    drawn = charts.bars({"HasAnswer": {"ring": proportion([1, 1, 0]), "base": proportion([0])}}, {"ring": 0.25})
    assert {"ring", "base", "66.7", "0.0", "0.25"} <= {*ElementTree.fromstring(drawn).itertext()}


def right(first, last, count=200):
    return [first <= number < last for number in range(count)]


CLOSE = {"base": right(0, 4), "ring": right(10, 120), "rag-bm25": right(20, 126), "rag-rerank": right(0, 114)}


@pytest.mark.parametrize(
    ("flags", "seconds", "expected"),
    [
        ({}, [], "nothing to choose from"),
        ({"ring": right(0, 100)}, [1], r"nothing to set ring against.* 50.0% \(43.1-56.9\)"),
        ({"ring": right(0, 0), "base": right(0, 0)}, [1, 2], "no method's response held a right answer"),
        ({"base": right(0, 4), "ring": right(0, 100)}, [0.1, 20], "Choose ring: .* 48.0 points .* 20 s .* 0.1 s"),
        ({"base": right(0, 4), "ring": right(0, 100)}, [], r"Choose ring: .* is beyond noise\.$"),
        # The same totals are a win where one method has all the other's answers, and noise where it has not.
        ({"ring": right(0, 100), "rag-bm25": right(0, 90)}, [1, 1], "Choose ring: "),
        ({"ring": right(0, 100), "rag-bm25": right(40, 130)}, [1, 1], "Choose ring, though it is no clear winner"),
        (CLOSE, [0.1, 1, 0.5, 2], "Choose rag-bm25 if time matters: it takes 0.5 s .* rag-rerank, .* within noise"),
        (CLOSE, [0.1, 1, 0.9, 2], "Choose ring if time matters"),
        (CLOSE, [0.1, 1, 0.9, 1.2], "Choose rag-rerank, though .* ring and rag-bm25 are within noise"),
        (CLOSE, [], "Choose by cost among rag-rerank, ring and rag-bm25:"),
        ({"base": right(0, 0, 4), "ring": right(0, 2, 4)}, [0.1, 9], "Ask more questions"),
    ],
)
def test_the_advice_claims_no_more_than_the_questions_show(flags, seconds, expected):
    assert re.search(expected, advice(flags, dict(zip(flags, seconds, strict=False))))


def test_the_advice_is_in_every_output_and_is_never_the_oracle_or_what_failed():
    compared = results(oracle=["salt", "moss"], ring=["salt", "no"], base=["no", "no"])
    said, text = compared.to_json()["advice"], page(compared)
    assert "ring has the highest" in said and not re.search("oracle|lora", said) and repr(compared).endswith(said)
    assert text.index(said) < text.index("<svg") < text.index("<table")
    assert "MS MARCO" in page(results(**{"rag-rerank": ["a", "b"]})) and "MS MARCO" not in text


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


def test_what_is_slow_is_left_out_of_the_default_and_can_be_named():
    assert methods_named("default,rag-token,rag-hyde")[-3:] == ["rag-rerank", "rag-token", "rag-hyde"]
    assert set(methods_named(None)) - set(methods_named(None, reader=False)) == {"rag-reader", "rag-pick"}
