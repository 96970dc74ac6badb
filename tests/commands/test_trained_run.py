"""One run, trained through all three stages until it knows its corpus, and then used."""

import dataclasses
import io
import json
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ring_jax
from ring_jax.answering.generation import Request
from ring_jax.answering.paper import single_pass
from ring_jax.corpus.records import Unit
from ring_jax.corpus.store.catalogs import Catalogs
from ring_jax.corpus.text import markup
from ring_jax.settings.training import LEARNED
from tests import tiny

QUESTION = "What do Brindle moths eat?"
UNSEEN = {"Quill": "What do Quill engines burn?", "Tarn": "Who wear yellow hats?"}


def parameters(ring):
    return {jax.tree_util.keystr(path): np.asarray(x) for path, x in jax.tree.leaves_with_path(ring.library.model)}


def test_it_recalls_the_right_unit_for_questions_it_never_saw(trained):
    """With one candidate of four units, the search must heed the question."""
    for title, answer in zip(UNSEEN, trained.ask_all(list(UNSEEN.values()), width=1), strict=True):
        assert (answer.evidence.title, answer.evidence.content) == (title, tiny.DOCUMENTS[title])
        assert (answer.verified, answer.source) == (True, title.lower())


def test_the_single_pass_recalls_and_answers(trained):
    answer = trained.ask(QUESTION, single_pass=True)
    assert (answer.source, answer.well_formed) == ("brindle", True)


def test_a_general_request_gets_the_base_models_response(trained):
    answer = trained.ask(tiny.GENERAL[0], decline=False)
    assert (answer.searched, answer.evidence, answer.verified) == (False, None, False)
    assert answer == ring_jax.load(trained.folder.root, stage="base").ask(tiny.GENERAL[0])


def test_declining_keeps_relevant_evidence_alone(trained):
    kept, foreign = trained.ask_all([QUESTION, "What do walruses drink?"], decline=True, threshold=0)
    assert (kept.source, kept.declined) == ("brindle", False)
    for declined in (foreign, trained.ask(tiny.GENERAL[0], decline=True)):
        assert (declined.evidence, declined.declined) == (None, True)


def test_a_search_that_finds_nothing_related_leaves_the_question_to_the_base_model(trained):
    question = "What do walruses drink?"
    answer = trained.ask(question, threshold=0, decline=False)
    assert (answer.searched, answer.evidence) == (True, None)
    assert answer.answer == ring_jax.load(trained.folder.root, stage="base").ask(question).answer
    assert trained.ask(question, threshold=0, drop_unrelated=False, decline=False).verified


def test_the_base_model_reads_the_passage_and_the_answer_streams_after_it(trained):
    seen = []
    answer = trained.ask(QUESTION, copy_bonus=0, watch=lambda so_far: seen.append(so_far) or True)
    request = f"Brindle\n{tiny.DOCUMENTS['Brindle']}\n\nAnswer from the passage above. {QUESTION}"
    assert answer.answer == ring_jax.load(trained.folder.root, stage="base").ask(request).response
    assert (seen[0].evidence, seen[0].answer, seen[-1]) == (answer.evidence, "", answer)
    assert len({so_far.answer for so_far in seen}) == 4  # After 0, 1, 5 and 8 tokens.


def test_a_large_copy_bonus_starts_the_answer_with_a_token_of_the_key_sentence(trained, chat):
    helped = trained.ask(QUESTION, copy_bonus=1000, max_answer_tokens=1)
    favoured = Request(QUESTION, Unit("Brindle", tiny.DOCUMENTS["Brindle"]), 1).bonuses(chat)
    assert helped.answer in {chat.decode([token]).strip() for token in favoured}
    assert helped.answer != trained.ask(QUESTION, copy_bonus=0, max_answer_tokens=1).answer


@pytest.mark.parametrize("hold", [True, False])
def test_a_single_pass_holds_its_route_after_the_lead_in(trained, chat, monkeypatch, hold):
    sampler = mock.Mock(wraps=single_pass.generate)
    monkeypatch.setattr(single_pass, "generate", sampler)
    trained.ask(QUESTION, single_pass=True, hold_route=hold)
    assert chat.decode(sampler.call_args.args[3].hold_after.tolist()) == markup.LEAD_IN * hold


def test_evidence_that_is_not_in_the_catalog_is_not_verified(trained):
    others = Catalogs({"main": trained.folder.catalog.keeping(np.zeros(4, bool))})
    memory = dataclasses.replace(trained.memories[0], catalog=others)
    assert dataclasses.replace(trained, memories=(memory,)).ask(QUESTION).declined
    answer = dataclasses.replace(trained, memories=(memory,)).ask(QUESTION, unverified=True)
    assert (answer.evidence.title, answer.verified, answer.source) == ("Brindle", False, None)


def test_each_stage_changes_what_it_trains_and_nothing_else(trained):
    stages = {"base": (), "cpt": ("memory_up", "memory_down"), "sft": ("router", "search_gate")}
    stages["rl"] = stages["sft"]
    before = None
    for stage, trains in stages.items():
        after = parameters(ring_jax.load(trained.folder.root, stage=stage))
        for name in before or ():
            assert (before[name].tobytes() != after[name].tobytes()) == any(x in name for x in trains), (stage, name)
        before = after
    # A checkpoint holds only what can be learned, so the frozen weights are checked in the model that trained.
    in_training = parameters(trained)
    assert sum(not any(x in name for x in LEARNED) for name in in_training) > 10
    assert all(in_training[name].tobytes() == before[name].tobytes() for name in before)


def test_asking_needs_no_corpus_text(trained, tmp_path, ring):
    run = shutil.copytree(trained.folder.root, tmp_path / "run", ignore=shutil.ignore_patterns("data", "logs"))
    assert not any(b"copper" in file.read_bytes() for file in run.rglob("*") if file.is_file())
    file = tiny.write_jsonl(tmp_path / "q.jsonl", [{"question": tiny.GENERAL[0]}, {"question": QUESTION}])
    status, out, _ = ring("ask", run, "--json", "--file", file)
    general, found = map(json.loads, out.splitlines())
    assert (status, general["evidence"]) == (0, None)
    assert {name: found[name] for name in ("question", "evidence", "verified", "source")} == {
        "question": QUESTION,
        "evidence": {"title": "Brindle", "content": tiny.DOCUMENTS["Brindle"]},
        "verified": True,
        "source": "brindle",
    }
    status, _, err = ring("eval", run)
    assert (status, "--questions" in err) == (2, True)


@pytest.mark.parametrize("flags", [(), ("--single-pass",)], ids=str)
def test_streamed_text_appears_once(trained, ring, monkeypatch, flags):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"\n{QUESTION}\n"))
    _, out, _ = ring("ask", trained.folder.root, *flags)
    source = "Verified: word for word from brindle (corpus.jsonl, line 2)."
    assert out.startswith(f"Recalled: Brindle\n  {tiny.DOCUMENTS['Brindle']}\n{source}")
    assert out.count("Recalled") == out.count("Answer:") == 1


def test_eval_scores_by_coverage_and_warns_of_trained_questions(trained, ring, tmp_path):
    rows = [
        {"question": QUESTION, "answers": ["copper"], "document": "brindle"},
        {"question": UNSEEN["Quill"], "answers": ["granite"], "document": "quill"},
    ]
    _, out, err = ring(
        "eval", trained.folder.root, "--json", "--questions", tiny.write_jsonl(tmp_path / "q.jsonl", rows)
    )
    report = json.loads(out)
    recall = {group: metrics["evidence_recall"]["value"] for group, metrics in report["groups"].items()}
    assert recall == {"all": 0.5, "questions": 1, "probes": 0, "verified": 0.5}
    assert "trained on 1 of these 2" in err


@pytest.mark.slow
def test_eval_labels_its_own_questions_as_synthetic(trained, ring):
    assert "Questions: synthetic" in ring("eval", trained.folder.root)[1]


def test_info_and_tensorboard(trained, ring):
    described = json.loads(ring("info", trained.folder.root, "--json")[1])
    assert (described["finished"], described["steps_saved"]) == (True, 524)
    tags = EventAccumulator(str(trained.folder.logs / "rl")).Reload().Tags()
    assert {"loss", "reward/title", "knowledge_share/layer_02", "tokens_per_second"} <= set(tags["scalars"])
    assert tags["tensors"] == ["rollouts"]


@pytest.mark.parametrize(
    ("question", "message"),
    [("  ", "empty"), ("caf\udce9?", "not valid UTF-8"), ("why " * 10**6, "over the limit"), ([], "string")],
    ids=len,
)
def test_a_question_that_cannot_be_asked(trained, question, message):
    with pytest.raises(ring_jax.RingError, match=message):
        trained.ask(question)
