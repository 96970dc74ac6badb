"""A default run's search and answers. The tiny base model understands nothing, so it is asked what it was taught."""

import json
import shutil
import signal

import jax
import numpy as np
import pytest

import ring_jax
from ring_jax.answering.records import DECLINED
from ring_jax.commands.info import info
from ring_jax.training.monitor import Monitor
from tests import tiny

CODE = "quill burn --moss\nquill rest"
TAUGHT = [
    *tiny.QUESTIONS,
    ("How do I start the engine?", CODE, "Manual"),
    ("Who wears yellow hats?", "Drummers", "Tarn"),
]
DOCUMENTS = tiny.DOCUMENTS | {"Manual": f"Start the engine so:\n```\n{CODE}\n```", "Moths": "Moths eat the ferry."}
LACKING = "Who owns the Orvale mines?"
SETTINGS = [
    *tiny.ADDRESSED,
    "Search.threshold = 0.5",
    "Reading.steps = 12",
    "Priming.steps = 150",
    "Priming.learning_rate = 1e-2",
    "Priming.rl_steps = 0",
    "Priming.search_steps = 3",
    "Reading.rl_questions = 4",
    "Reading.group = 4",
    "Addressing.questions = 16",
    "RL.steps = 6",
    "RL.temperature = 4",
    "DataSettings.validation_fraction = 0",
    "Settings.scorecard_questions = 0",
]


@pytest.fixture(scope="module")
def given(tmp_path_factory, base_folder, bert_folder):
    folder = tmp_path_factory.mktemp("taught")
    corpus = [{"id": title, "title": title, "text": text} for title, text in DOCUMENTS.items()]
    questions = [{"question": q, "answers": [a], "document": d} for q, a, d in TAUGHT]
    questions.append({"question": LACKING, "answers": [], "document": "Orvale"})
    files = {
        name: tiny.write_jsonl(folder / f"{name}.jsonl", rows)
        for name, rows in {"corpus": corpus, "questions": questions}.items()
    }
    given = files | {"base": base_folder, "gin_params": [*SETTINGS, f"Addressing.embedder = {str(bert_folder)!r}"]}
    ring_jax.prime(out=folder / "primer", **given)
    return given | {"primer": folder / "primer"}


@pytest.fixture(scope="module")
def taught(given, tmp_path_factory):
    return ring_jax.train(**given, out=tmp_path_factory.mktemp("run"))


def bits(ring):
    [memory] = ring.memories
    parts = {"adapter": memory.adapter, "gates": memory.encoder.gates, "keys": memory.table.keys}
    return {name: b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(one)) for name, one in parts.items()}


def test_a_fact_is_short_and_code_is_whole_and_fenced_behind_its_introduction(taught):
    answers = taught.ask_all([question for question, *_ in TAUGHT])
    assert [(one.source, one.answer) for one in answers] == [
        (source, DOCUMENTS["Manual"] if answer == CODE else answer) for _, answer, source in TAUGHT
    ]
    for one in answers:
        assert one.evidence.content[slice(*one.span)] == one.answer
        assert [cited.content for cited in one.citations] == [one.evidence.content]


def test_a_fact_that_the_model_doubts_comes_as_its_sentence(taught):
    assert [taught.ask(TAUGHT[0][0], coverage=x).answer for x in (0.01, 1)] == ["blue salt", "Orvale mines blue salt."]


def test_a_detail_that_the_passage_on_the_subject_lacks_is_declined_with_that_passage_as_the_nearest(taught, ring):
    doubted, forced = (
        json.loads(ring("ask", taught.folder.root, LACKING, "--json", *x)[1]) for x in ([], ["--always-search"])
    )
    assert (doubted["answer"], doubted["evidence"], doubted["citations"], doubted["declined"]) == (
        DECLINED,
        None,
        [],
        True,
    )
    assert doubted["nearest"]["content"] == forced["evidence"]["content"] == DOCUMENTS["Orvale"]
    assert "Nearest passage: Orvale (word for word" in ring("ask", taught.folder.root, LACKING)[1]


def test_what_the_base_model_writes_is_not_given_unless_the_passage_bears_it_out(taught, monkeypatch):
    for written, given in (("It mines blue salt.", True), ("It mines 40 tons of salt.", False)):
        monkeypatch.setattr("ring_jax.answering.readers.respond", lambda *_, text=written: [(text, True)])
        answer = taught.ask(TAUGHT[0][0], quote=False)
        assert (answer.answer, answer.quoted, answer.declined) == (written if given else DECLINED, False, not given)


def test_eval_counts_questions_with_no_answer_apart(taught, given, ring):
    groups = json.loads(ring("eval", taught.folder.root, "--questions", given["questions"], "--json")[1])["groups"]
    assert (groups["all"]["has_answer"]["count"], groups["unanswerable"]["declined"]["value"]) == (len(TAUGHT), 1)


def test_each_stage_trains_the_adapter_the_gates_and_the_keys(taught):
    cpt, sft, rl = (bits(ring_jax.load(taught.folder.root, stage=stage)) for stage in ("cpt", "sft", "rl"))
    assert rl == bits(taught)
    assert all(cpt[name] != sft[name] for name in cpt) and all(sft[name] != rl[name] for name in ("adapter", "gates"))


def test_asking_needs_neither_the_embedder_nor_any_text(taught, given, tmp_path, monkeypatch):
    monkeypatch.setattr("ring_jax.training.embedder.Encoder.load", None)
    ring_jax.share(taught.folder.root, tmp_path / "shared")
    assert ring_jax.load(tmp_path / "shared", base=given["base"]).ask(TAUGHT[0][0]).answer == TAUGHT[0][1]


def test_a_run_that_is_stopped_in_sft_and_in_rl_resumes_to_the_same_bits(taught, given, tmp_path, monkeypatch):
    def stop(monitor, step, _):
        if (monitor._name, step) in (("SFT", 5), ("RL", 1)):
            signal.raise_signal(signal.SIGTERM)

    for stage in ("sft", "rl"):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(Monitor, "step_done", stop)
            ring_jax.train(**given, out=tmp_path)
        saved = info(tmp_path)["stages"][stage]
        assert 0 < saved["saved"] < saved["steps"]
    assert bits(ring_jax.train(**given, out=tmp_path)) == bits(taught)


def test_a_share_does_not_say_where_the_embedder_was(taught, given, bert_folder, tmp_path):
    ring_jax.share(taught.folder.root, shared := tmp_path / "shared")
    assert not any(str(bert_folder.parent) in file.read_text() for file in shared.rglob("*.json"))
    assert ring_jax.load(shared, base=given["base"]).ask(TAUGHT[0][0]).answer == "blue salt"


def test_rag_gets_the_same_adapter(taught, given, tmp_path, monkeypatch):
    rivals = ring_jax.rivals(taught.folder.root, given["corpus"], tmp_path)
    assert rivals["rag-reader"].ask(TAUGHT[0][0]).answer == "blue salt" != rivals["rag-bm25"].ask(TAUGHT[0][0]).answer
    monkeypatch.setattr("ring_jax.answering.addresses.ByAddress.recite", None)
    assert [one.answer for one in rivals["rag-pick"].ask_all([TAUGHT[0][0], LACKING])] == ["blue salt", DECLINED]


def test_a_branch_cannot_change_the_lessons_of_an_adapter_that_it_inherits(taught, tmp_path):
    with pytest.raises(ring_jax.RingError, match="Branch from its CPT"):
        ring_jax.train(out=tmp_path, start_from=f"{taught.folder.root}:sft", gin_params=["Reading.cases = 3"])


def test_forgetting_a_document_trains_the_adapter_and_the_gates_again_without_it(taught, tmp_path):
    run = shutil.copytree(taught.folder.root, tmp_path / "run")
    ring_jax.forget(run, documents=["Tarn"])
    after = ring_jax.load(run)
    assert all(bits(after)[name] != bits(taught)[name] for name in ("adapter", "gates"))
    assert len(after.memories[0].table.keys) == len(DOCUMENTS) - 1
    assert after.ask(TAUGHT[0][0]).answer == "blue salt" and after.ask(TAUGHT[-1][0]).source != "Tarn"


def test_a_run_with_no_questions_answers_from_its_own_copy_of_the_primer(given, tmp_path, ring):
    primer = shutil.copytree(given["primer"], tmp_path / "primer")
    run = ring_jax.train(**given | {"questions": None, "primer": primer}, out=tmp_path / "run")
    shutil.rmtree(primer)
    assert ring_jax.load(run.folder.root).ask(TAUGHT[0][0]).answer == "blue salt"

    other = tiny.write_base(tmp_path / "other", layers=2)
    flags = "--corpus", given["corpus"], "--base", other, "--out", tmp_path / "refused"
    status, _, error = ring("train", *flags, "--primer", run.folder.primer)
    assert status == 2 and "Make one with `ring prime`" in error
