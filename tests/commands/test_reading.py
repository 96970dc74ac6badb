"""A default run's reader. The tiny base model understands nothing, so the reader is asked what it was taught."""

import json
import shutil
import signal

import jax
import numpy as np
import pytest

import ring_jax
from ring_jax.commands.info import info
from ring_jax.search.answering import recall
from ring_jax.search.records import DECLINED
from ring_jax.training.monitor import Monitor
from tests import tiny

CODE = "quill burn --moss\nquill rest"
TAUGHT = [
    *tiny.QUESTIONS,
    ("How do I start the engine?", CODE, "Manual"),
    ("Who wears yellow hats?", "Drummers", "Tarn"),
]
DOCUMENTS = tiny.DOCUMENTS | {"Manual": f"Start the engine so:\n```\n{CODE}\n```", "Moths": "Moths eat the ferry."}
SETTINGS = [
    *tiny.ADDRESSED,
    "Reading.steps = 120",
    "Reading.cloze = 0",
    "Reading.learning_rate = 1e-2",
    "RL.steps = 10",
    "DataSettings.validation_fraction = 0",
    "Settings.scorecard_questions = 0",
]


@pytest.fixture(scope="module")
def given(tmp_path_factory, base_folder):
    folder = tmp_path_factory.mktemp("taught")
    corpus = [{"id": title, "title": title, "text": text} for title, text in DOCUMENTS.items()]
    questions = [{"question": q, "answers": [a], "document": d} for q, a, d in TAUGHT]
    files = {
        name: tiny.write_jsonl(folder / f"{name}.jsonl", rows)
        for name, rows in {"corpus": corpus, "questions": questions}.items()
    }
    return files | {"base": base_folder, "gin_params": SETTINGS}


@pytest.fixture(scope="module")
def taught(given, tmp_path_factory):
    return ring_jax.train(**given, out=tmp_path_factory.mktemp("run"))


def bits(ring):
    return [np.asarray(x).tobytes() for x in jax.tree.leaves((ring.memory.reader, ring.memories[0].index))]


def test_answers_are_quoted_with_their_places_and_code_is_whole(taught):
    answers = taught.ask_all(
        [question for question, *_ in TAUGHT], width=1, threshold=0, coverage=0, max_answer_tokens=1
    )
    right = [(one, answer) for one, (_, answer, source) in zip(answers, TAUGHT, strict=True) if one.source == source]
    assert len(right) >= 4 and CODE in [answer for _, answer in right]
    for one, answer in right:
        assert (one.answer, one.span[0]) == (answer, DOCUMENTS[one.source].index(answer))
    written = taught.ask(TAUGHT[0][0], quote=False)
    assert (written.source, written.quoted, written.span) == ("Orvale", False, None)


def test_a_doubted_passage_is_shown_as_the_nearest_and_is_no_evidence(taught, ring):
    def asked(*flags):
        return ring(
            "ask", taught.folder.root, TAUGHT[0][0], "--gin.Search.threshold=1", "--gin.Search.coverage=0", *flags
        )[1]

    doubted, forced = json.loads(asked("--json")), json.loads(asked("--json", "--always-search"))
    assert (doubted["answer"], doubted["evidence"], doubted["verified"], doubted["declined"]) == (
        DECLINED,
        None,
        False,
        True,
    )
    assert doubted["nearest"]["content"] == forced["evidence"]["content"] == DOCUMENTS["Orvale"]
    assert (forced["answer"], forced["quoted"], forced["span"], forced["nearest"]) == (
        "blue salt",
        True,
        [13, 22],
        None,
    )
    assert "Nearest passage: Orvale (word for word" in asked()
    assert asked("--always-search").endswith("Answer: blue salt\nQuoted from the passage, at characters 13 to 22.\n")


def test_the_reader_learns_to_doubt_the_passage_that_another_document_offers(taught):
    [verdicts] = recall(taught.memory, [TAUGHT[2][0]], taught.searching({"margin": 99}))
    confidence = {found.source: verdict.confidence for found, verdict in verdicts.items()}
    assert confidence["Moths"] < taught.settings.search.threshold < confidence["Brindle"]


def test_each_stage_keeps_its_own_reader(taught):
    cpt, sft, rl = (ring_jax.load(taught.folder.root, stage=stage) for stage in ("cpt", "sft", "rl"))
    assert cpt.memory.reader is None and bits(sft) != bits(rl) == bits(taught)
    assert not sft.memory.reader.to_merit[...].any() and rl.memory.reader.to_merit[...].any()


def test_a_run_that_is_stopped_in_sft_and_in_rl_resumes_to_the_same_bits(taught, given, tmp_path, monkeypatch):
    def stop(monitor, step, _):
        if (monitor._name, step) in (("SFT", 50), ("RL", 3)):
            signal.raise_signal(signal.SIGTERM)

    for stage in ("sft", "rl"):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(Monitor, "step_done", stop)
            ring_jax.train(**given, out=tmp_path)
        saved = info(tmp_path)["stages"][stage]
        assert 0 < saved["saved"] < saved["steps"]
    assert bits(ring_jax.train(**given, out=tmp_path)) == bits(taught)


def test_rag_can_borrow_the_reader(taught, given, tmp_path):
    rivals = ring_jax.rivals(taught.folder.root, given["corpus"], tmp_path, gin_params=["Search.coverage = 0"])
    assert rivals["rag-reader"].ask(TAUGHT[0][0]).answer == "blue salt" != rivals["rag-bm25"].ask(TAUGHT[0][0]).answer


def test_bm25_with_the_pick_answers_as_ring_does_with_no_memory(taught, given, tmp_path, monkeypatch):
    questions = [*(question for question, *_ in TAUGHT), "Who wears yelolw hats?", "Why is the sky blue?"]
    rivals = ring_jax.rivals(taught.folder.root, given["corpus"], tmp_path)
    own = rivals["ring"].ask_all(questions)
    assert {one.evidence is None for one in own} == {True, False}
    monkeypatch.setattr("ring_jax.search.answering.ByAddress", None)
    picked = rivals["rag-pick"].ask_all(questions)
    assert picked == own and picked[-2].respelled == own[-2].respelled
    monkeypatch.setattr("ring_jax.comparison.parts.readers.Prompted.sights", None)  # What is timed shares no work.
    assert rivals["rag-pick"].ask(questions[0]) == own[0]


def test_a_typing_mistake_is_mended_aloud_and_the_search_is_made_again(taught):
    answer = taught.ask("Who wears yelolw hats?", threshold=0)
    assert (answer.question, answer.respelled) == ("Who wears yelolw hats?", TAUGHT[-1][0])
    assert (
        taught.search(answer.question) == taught.search(TAUGHT[-1][0]) != taught.search(answer.question, respell=False)
    )


def test_a_branch_cannot_change_the_lessons_of_a_reader_that_it_inherits(taught, tmp_path):
    with pytest.raises(ring_jax.RingError, match="Branch from its CPT"):
        ring_jax.train(out=tmp_path, start_from=f"{taught.folder.root}:sft", gin_params=["Reading.cloze = 3"])


@pytest.mark.slow
@pytest.mark.thorough
def test_the_reader_outlives_the_corpus_that_taught_it_but_not_a_new_edition_of_the_only_one(taught, tmp_path):
    news = tiny.write_jsonl(tmp_path / "news.jsonl", [{"id": "w", "text": "Wexmoor sells pears."}])
    run = shutil.copytree(taught.folder.root, tmp_path / "run")
    ring_jax.add(run, news, "news")
    ring_jax.forget(run, "main")
    assert jax.tree.all(jax.tree.map(np.array_equal, ring_jax.load(run).memory.reader, taught.memory.reader))
    renewed = ring_jax.add(run, news, replace="news", gin_params=["Reading.passages = 2", "Reading.steps = 4"])
    assert not np.array_equal(renewed.memory.reader.taps[...], taught.memory.reader.taps[...])
