"""The reader's arithmetic, against brute force over the text of every response."""

import itertools
import json

import jax
import numpy as np
import pytest

from ring_jax.bundled import BUNDLED
from ring_jax.corpus.records import Instruction, Unit
from ring_jax.data.finding import WORDS, Queries, question_codes
from ring_jax.data.lessons import Candidate, Lesson, bundled_lessons
from ring_jax.model.config import Experts
from ring_jax.model.experts import Routing
from ring_jax.model.index import Index
from ring_jax.model.reader import Kind, Reader, best_span
from ring_jax.model.weights import abstract_decoder, load_decoder
from ring_jax.placement.ahead_of_time import head_needs
from ring_jax.scoring.matching import f1
from ring_jax.search.sights import Page, findings, stacked
from ring_jax.training.cases import Course
from ring_jax.training.finder import start_index
from ring_jax.training.reader_losses import ExpectedReward
from ring_jax.training.rewards import RewardWeights
from ring_jax.training.settings import RL, SFT, Addressing, Reading
from tests import tiny

ORVALE, QUILL = (Unit(title, tiny.DOCUMENTS[title], title) for title in ("Orvale", "Quill"))
LESSON = Lesson(
    "What is mined?",
    Kind.ANSWERS,
    (Candidate(ORVALE, 1.0, 0.5), Candidate(QUILL, 2.0, 0.4, opens=True)),
    "blue salt",
    "salt",
)


@pytest.fixture(scope="module")
def model(base):
    model = load_decoder(base, Experts(), tiny.on())
    model.reader = Reader(model.arch, model.execution.mesh).started(0)
    model.index = Index(1, 1, 1, model.arch.embed, model.execution.mesh)
    start_index(model.index, [ORVALE], compact=False)
    return model


@pytest.fixture(scope="module")
def course(model, chat):
    course = Course([LESSON], chat, RewardWeights())
    course.look(model)
    return course


def quotations(page, spans):
    """Each one's text and log-probability."""
    allowed = itertools.product(np.flatnonzero(page.opens), np.flatnonzero(page.closes))
    return {(i, j): (page.content[page.starts[i] : page.ends[j]], spans[i, j]) for i, j in allowed if i <= j}


def test_the_expected_reward_is_the_mean_over_every_response(model, course):
    queries = Queries(question_codes([LESSON.question], 1, WORDS), np.zeros(1, int), np.ones(1))
    cases = course.cases([LESSON], 3, queries, seed=1)
    _, metrics = jax.jit(lambda model, cases: ExpectedReward(RewardWeights())(model, cases, Routing.BASIC))(
        model, cases
    )
    metrics = jax.device_get(metrics)
    opinion = jax.device_get(jax.jit(Reader.__call__)(model.reader, cases.sight, cases.found, 3, jax.random.key(1)))
    picks = np.asarray(jax.nn.softmax(np.array([1.0, 2.0 + 3]) + cases.sight.gain[0, :2]))
    own = quotations(course.seen[ORVALE, LESSON.question][0], opinion.spans[0, 0]).values()
    assert sum(np.exp(log_prob) for _, log_prob in own) == pytest.approx(1, abs=1e-4)
    mean_f1 = sum(np.exp(log_prob) * f1(text, ["blue salt"]) for text, log_prob in own)
    assert metrics["reward/answer"] == pytest.approx(picks[0] * np.exp(opinion.kinds[0, 0, 0]) * mean_f1, rel=1e-3)
    assert cases.picking[0, 0] == pytest.approx(2.6) and cases.picking[0, 1] < 0.5
    assert metrics["reward/search"] == pytest.approx(picks @ cases.picking[0, :2], rel=1e-3)


def test_padding_changes_no_opinion(model, course):
    _, sight = course.seen[ORVALE, LESSON.question]
    size, read = len(sight.real), jax.jit(Reader.__call__)
    tight, padded = (
        read(model.reader, stacked([sight], n), findings(LESSON.candidates[:1]), 3) for n in (size, size + 9)
    )
    np.testing.assert_allclose(np.exp(padded.spans[:, :size, :size]), np.exp(tight.spans), atol=1e-6)
    np.testing.assert_allclose(padded.kinds, tight.kinds, atol=1e-5)


def test_a_quotation_grows_to_hold_a_likely_answer_as_coverage_counts_for_more():
    spans = np.full((12, 12), -1e9)
    spans[2, 2], spans[3, 3], spans[2, 6], spans[2, 3], spans[9, 9] = np.log([0.7, 0.01, 0.1, 0.01, 0.001])
    chosen = [best_span(spans, np.ones(12, bool), coverage).tolist() for coverage in (0, 2)]
    assert chosen == [[2, 2], [2, 6]]


@pytest.mark.parametrize("content", ["渡船每天黎明出发。", "Café  au lait, 🦆 ducks.", "x"])
def test_a_quotation_never_cuts_a_word_or_a_character_and_never_takes_the_title(chat, content):
    page = Page.of(chat, Unit("Orvale", content))
    texts = {text for text, _ in quotations(page, np.zeros((99, 99))).values()}
    assert content in texts and all(text == text.strip() for text in texts)
    assert texts.isdisjoint({"Caf", "uck", "", "duc"})
    assert ("黎明" in texts) == ("黎明" in content)


def test_every_bundled_answer_is_in_its_passage_and_lessons_are_of_every_kind():
    rows = [*map(json.loads, (BUNDLED / "reading.jsonl").read_text(encoding="utf-8").splitlines())]
    assert all(answer in row["content"] for row in rows for _, answer in row["answered"])
    lessons = bundled_lessons(12, [Instruction("Write a poem about a white shark.")], np.random.default_rng(0))
    assert {lesson.kind for lesson in lessons} == {*Kind}
    for lesson in lessons:
        [row] = (row for row in rows if row["content"] == lesson.candidates[0].unit.content)
        assert (lesson.question in dict(row["answered"])) == (lesson.kind is Kind.ANSWERS)


@pytest.mark.parametrize("stage", [SFT(steps=2), RL(steps=2)], ids=["sft", "rl"])
def test_a_plan_compiles_the_readers_steps_from_shapes_alone(base, stage):
    shapes = abstract_decoder(base.architecture, Experts(), tiny.on({"fsdp": 2}))
    shapes.index = Index(64, 1, 1, shapes.arch.embed, shapes.execution.mesh)
    needs = head_needs(shapes, stage, Addressing(enabled=True, single_pass=False, questions=4), Reading(cases=2), 100)
    assert needs.collective_bytes > 0 and shapes.reader is None
