"""What `ring export` measures, and the training that it offers."""

import itertools
import shlex
import shutil

import pytest

import ring_jax
from ring_jax.answering.records import Answer
from ring_jax.commands.export import recall, single_pass_run
from ring_jax.corpus.records import Question
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.model.base import Base
from ring_jax.settings.bindings import read_bindings
from ring_jax.training.interrupts import Interrupted
from tests import tiny
from tests.commands.conftest import LEARNING

ASKED = [{"question": question, "answers": [answer]} for question, answer, _ in tiny.QUESTIONS]
NO_STEPS = "--gin.STEPS=0", "--gin.Experts.layer_share=0.7", "--seconds=0"
FIRST_FOUND = "--gin.Search.width=1", "--gin.Search.hops=1", "--gin.Search.threshold=0"


def figures(text):
    """The evidence recall of the export, and of the run's own search."""
    return [float(line.split("|")[2].split("%")[0]) for line in text.splitlines() if line.startswith("| the ")]


def test_an_untaught_export_shows_its_recall_and_offers_a_command_that_works(addressed, ring, tmp_path):
    run = shutil.copytree(addressed.folder.root, tmp_path / "a run")
    ring_jax.forget(run, documents="tarn")
    questions = tiny.write_jsonl(tmp_path / "questions.jsonl", ASKED)
    status, out, err = ring("export", run, tmp_path / "out", "--questions", questions, *FIRST_FOUND)
    card = (tmp_path / "out" / "README.md").read_text()
    assert (status, "RECALLS NOTHING" in err, "RECALLS NOTHING" in card, str(tmp_path) in card) == (
        0,
        True,
        True,
        False,
    )
    assert figures(out) == figures(card) == [0, 100]

    _, *offered = shlex.split(out.splitlines()[-1])
    status, out, err = ring(*offered, *NO_STEPS)
    assert (status, "Warning" in err, "--teach" in out) == (0, False, False), err
    taught = {unit.content for unit in Prepared(tmp_path / "out-run" / "data").units}
    assert taught == {unit.content for unit in Prepared(addressed.folder.prepared).units} - {tiny.DOCUMENTS["Tarn"]}
    assert "| main | 15 | 15 |" in (tmp_path / "out-taught" / "README.md").read_text()

    again = "export", run, tmp_path / "again", "--teach", tmp_path / "out-run"
    assert "begun with other settings" in ring(*again)[2]
    assert "Already finished" in ring(*again, *NO_STEPS)[2]
    ring_jax.forget(run, documents="quill")
    assert "not taught the documents" in ring("export", run, tmp_path / "third", *again[3:], *NO_STEPS)[2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--seconds=-1"], "from 0 up"),
        (["--seconds=nan"], "from 0 up"),
        (["--questions=none.jsonl"], "none.jsonl"),
        (["--teach=new", "--stage=cpt"], "no --stage"),
        (["--teach=out"], "folder of its own"),
        (["--teach=run/new"], "folder of its own"),
        (["--teach=."], "folder of its own"),
    ],
)
def test_a_mistake_is_refused_before_the_run_is_opened(ring, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    status, _, err = ring("export", "run", "out", *words)
    assert (status, message in err, [*tmp_path.iterdir()]) == (2, True, []), err


def test_a_question_that_is_too_long_is_refused_before_the_teaching(addressed, ring, tmp_path):
    questions = tiny.write_jsonl(tmp_path / "long.jsonl", [*ASKED, {"question": "why " * 3000, "answers": ["so"]}])
    words = addressed.folder.root, tmp_path / "out", "--teach", tmp_path / "new", "--questions", questions
    status, _, err = ring("export", *words, *NO_STEPS)
    assert (status, "over the limit" in err, [*tmp_path.iterdir()]) == (2, True, [questions])


def test_the_new_runs_settings_leave_the_runs_own_search_alone(addressed, ring, tmp_path, monkeypatch):
    searches = []
    monkeypatch.setattr(
        "ring_jax.commands.export.measure", lambda *rings, **_: searches.extend(x.settings.search for x in rings[:2])
    )
    words = addressed.folder.root, tmp_path / "out", "--teach", tmp_path / "new", "--gin_file=ablations/dense.gin"
    assert ring("export", *words, *NO_STEPS, "--seconds=1")[0] == 0
    taught, own = searches
    assert taught.single_pass and own == addressed.settings.search


def test_teaching_that_is_stopped_is_no_success(ring, monkeypatch):
    def stopped(**_):
        raise Interrupted(0)

    monkeypatch.setattr("ring_jax.commands.export.export", stopped)
    with pytest.raises(SystemExit, match="143"):
        ring("export", "run", "out", "--teach=new")


def test_the_questions_may_have_their_own_field_names(addressed, ring, tmp_path):
    questions = tiny.write_jsonl(tmp_path / "own.jsonl", [{"wish": "Why?", "answers": ["so"]}])
    words = "export", addressed.folder.root, tmp_path / "out", "--questions", questions, "--seconds=0"
    assert ring(*words)[0] == 2
    status, out, err = ring(*words, "--field=question=wish")
    assert (status, "wish" in out.splitlines()[-1]) == (0, True), err


@pytest.mark.parametrize("words", [["file/out", "--teach=new"], ["out", "--teach=file/new"]])
def test_a_folder_that_cannot_be_made_is_refused_before_the_teaching(ring, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    status, _, err = ring("export", "run", *words)
    assert (status, "Cannot write to file/" in err) == (2, True), err


@pytest.mark.parametrize("out", ["a-run/exported", "a"])
def test_the_offered_run_is_never_in_the_old_one(addressed, ring, tmp_path, monkeypatch, out):
    run = shutil.copytree(addressed.folder.root, tmp_path / "a-run")
    monkeypatch.setattr("ring_jax.commands.export.stock_mixture", lambda arch: None)
    offered = shlex.split(ring("export", run, tmp_path / out)[2].splitlines()[-1])
    assert offered[offered.index("--teach") + 1] == f"{run}-single"


def test_a_family_with_no_class_is_told_what_works(addressed, ring, tmp_path, monkeypatch):
    monkeypatch.setattr("ring_jax.commands.export.stock_mixture", lambda arch: None)
    status, _, err = ring("export", addressed.folder.root, tmp_path / "out")
    assert (status, "`ring serve`" in err, [*tmp_path.iterdir()]) == (2, True, [])
    assert ring(*shlex.split(err.splitlines()[-1])[1:], *NO_STEPS)[0] == 0
    assert Base.find(tmp_path / "out-taught").json("config.json")["model_type"] == "llama"


def test_a_run_without_its_text_recites_the_units_to_teach(addressed, base, tmp_path):
    ring_jax.share(addressed.folder.root, tmp_path / "shared")
    shared = ring_jax.load(tmp_path / "shared", base=base.folder)
    lesson = single_pass_run.Teaching.of(shared, base, tmp_path / "new", read_bindings([single_pass_run.RECIPE]))
    expected = {unit.text for unit in Prepared(addressed.folder.prepared).units}
    assert (
        {unit.text for unit in lesson.carried.replayed}
        == {unit.text for unit in single_pass_run.some_units(shared, 99)}
        == expected
    )


@pytest.mark.parametrize(("seconds", "rounds"), [(1, [8]), (20, [8, 12]), (999, [8, 32, 10])])
def test_measuring_asks_as_many_questions_as_its_time_allows(addressed, monkeypatch, seconds, rounds):
    asked = []

    def a_second_each(_, questions):
        asked.append(questions)
        return [*map(Answer, questions)]

    monkeypatch.setattr(recall, "as_exported", a_second_each)
    monkeypatch.setattr(recall, "monotonic", lambda: sum(map(len, asked)))
    monkeypatch.setattr(type(addressed), "ask_all", lambda _, questions, **search: [*map(Answer, questions)])
    monkeypatch.setattr(addressed.library, "batch", 32)
    questions = [Question(f"Why {number}?", ("so",)) for number in range(50)]
    measured = recall.measure(addressed, addressed, questions, seconds, synthetic=False)
    assert ([*map(len, asked)], measured.asked, len({*itertools.chain(*asked)})) == (rounds, sum(rounds), sum(rounds))
    assert ("of 50" in str(measured)) == (sum(rounds) < 50)


@pytest.mark.slow
def test_teaching_raises_the_recall(base_folder, inputs, tmp_path):
    run = tmp_path / "run"
    ring_jax.train(base=base_folder, out=run, **inputs, gin_params=tiny.ADDRESSED)
    before = ring_jax.export(run, tmp_path / "before")
    with tiny.optimised():
        after = ring_jax.export(run, tmp_path / "after", teach=tmp_path / "taught", gin_params=LEARNING)
    low, high = (one.recall.exported.groups["all"]["evidence_recall"] for one in (before, after))
    assert (low.value, high.low > low.high, bool(before.offer), after.offer) == (0, True, True, None)
