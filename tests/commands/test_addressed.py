"""The default recipe: a run with a finder and addresses, in two experts."""

import json
import pathlib
import shutil
import signal
import time

import jax
import numpy as np
import pytest

import ring_jax
from ring_jax import console
from ring_jax.answering.records import GENERAL
from ring_jax.answering.rehearsal import rehearse
from ring_jax.commands.info import info
from ring_jax.corpus.records import Unit
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.data.directory import unit_tokens
from ring_jax.model.decoder import causal
from ring_jax.model.experts import Routing
from ring_jax.run.checkpoints import learned
from ring_jax.training.monitor import Monitor
from tests import tiny

SETTINGS = tiny.IN_TWO_EXPERTS
QUESTIONS = {
    key: f"is invoice {text.split()[1]} paid" for key, (title, text) in tiny.RECORDS.items() if title == "Invoice"
}
QUESTIONS |= {key: f"What was sent to {key}?" for key in tiny.RECORDS.keys() - QUESTIONS.keys()}
QUESTIONS |= {"brindle": "moth eating copper", "tarn": "Who wears yellow hats?"}


@pytest.fixture
def copy(addressed, tmp_path):
    return shutil.copytree(addressed.folder.root, tmp_path / "run")


def bits(ring):
    return [
        np.asarray(x).tobytes()
        for x in jax.tree.leaves([(learned(one.model), one.address_table, one.adapter) for one in ring.memories])
    ]


def sources(ring, **search):
    return [answer.source for answer in ring.ask_all([*QUESTIONS.values()], hops=1, threshold=0, **search)]


def test_each_record_is_found_among_those_like_it_with_no_corpus_text(addressed, copy):
    for name in ("data", "logs"):
        shutil.rmtree(copy / name)
    assert not any(b"INV100" in file.read_bytes() for file in copy.rglob("*") if file.is_file())
    loaded = ring_jax.load(copy)
    assert bits(loaded) == bits(addressed)
    # The tiny base model's likelihoods are noise, so the finder's first choice is taken.
    assert sources(loaded, width=1) == [*QUESTIONS]
    answer = loaded.ask(QUESTIONS["inv243"], width=1, hops=1, threshold=0)
    assert (answer.evidence.content, answer.verified) == (tiny.RECORDS["inv243"][1], True)


def test_the_plain_forward_pass_writes_every_piece_from_its_address_alone(addressed):
    [memory], units = addressed.memories, Prepared(addressed.folder.prepared).units
    directory, start, size = memory.directory, len(memory.directory.prompt) - 1, memory.directory.piece_tokens
    assert set(directory.experts) == {1, 2}
    cut = [
        tokens[i : i + size]
        for unit in units
        for tokens in [unit_tokens(memory.chat, unit)]
        for i in range(0, len(tokens), size)
    ]
    tokens = np.array([[*directory.prompt, *piece, *[0] * (size - len(piece))] for piece in cut])
    route = np.broadcast_to(directory.experts[directory.owners, None], tokens.shape)

    def right(addresses):
        address = addresses[: len(cut), None] * (np.arange(tokens.shape[1]) >= start)[:, None]
        hidden = memory.model(tokens, *causal(tokens), Routing.RECITE, route, address=address)[0]
        best = directory.vocabulary[np.asarray(memory.model.logits(hidden))[..., directory.vocabulary].argmax(-1)]
        return [row[start : start + len(piece)].tolist() == piece for row, piece in zip(best, cut, strict=True)]

    assert all(right(memory.address_table.addresses[...]))
    assert np.mean(right(0 * memory.address_table.addresses[...])) < 0.5
    assert info(addressed.folder.root)["corpora"]["main"]["recital"] == {
        "units": 16,
        "recited": 16,
        "documents_with_errors": [],
    }


def test_a_request_about_nothing_in_the_corpus_is_declined_unless_general_replies_are_allowed(addressed, ring):
    assert addressed.ask(tiny.GENERAL[0]).declined and addressed.search(tiny.GENERAL[0]) == []
    answer = addressed.ask(tiny.GENERAL[0], decline=False)
    assert (answer.searched, answer.evidence, answer.answer.startswith(GENERAL)) == (False, None, True)
    assert answer == ring_jax.load(addressed.folder.root, stage="base").ask(tiny.GENERAL[0])
    assert ring("ask", addressed.folder.root, tiny.GENERAL[0], "--no-decline")[1].startswith(f"Answer: {GENERAL}")


def test_a_greeting_or_a_question_about_the_documents_gets_their_titles(addressed):
    asked = ["Hi!", "What are the documents about?", QUESTIONS["tarn"], "what do you know", "Do you know Tarn?", "Why?"]
    answers = addressed.ask_all(asked)
    assert [one.described for one in answers] == [True, True, False, True, False, False]
    assert answers[0].answer == 'I answer questions from 16 documents, such as "Invoice" and "Shipment".'


def test_no_answer_rests_on_a_garbled_recital(addressed, monkeypatch):
    monkeypatch.setattr("ring_jax.answering.addresses.unit_from", lambda *_: Unit("Tarn", "Herons wear yellow hats."))
    assert addressed.search(QUESTIONS["tarn"]) == []
    for search in ({}, {"threshold": 0}, {"decline": False}):
        assert addressed.ask(QUESTIONS["tarn"], **search).evidence is None
    assert addressed.ask(QUESTIONS["tarn"], unverified=True, threshold=0).evidence


def test_what_was_trained_in_bfloat16_is_recited_in_float32_and_the_other_way_round(
    addressed, base_folder, corpus, tmp_path
):
    narrow = ["Hardware.dtype = 'bfloat16'"]
    trained = ring_jax.train(corpus, base_folder, tmp_path, stages="cpt", gin_params=[*SETTINGS, *narrow])
    for run, params in ((trained, []), (addressed, narrow)):
        assert len(rehearse(ring_jax.load(run.folder.root, gin_params=params).memories[0], 99, 0)) == 16


def test_a_watcher_sees_the_leading_candidate_before_the_pick(addressed):
    seen = []
    answer = addressed.ask(QUESTIONS["tarn"], watch=seen.append)
    glimpses = [one.recalling for one in seen if not one.evidence]
    assert len(glimpses) > 1 and all(f"Tarn: {tiny.DOCUMENTS['Tarn']}".startswith(text) for text in glimpses)
    assert seen[-1] == answer
    assert set(addressed.explain(answer).experts.ravel()) == {0, answer.expert}


def test_search_and_ask_print_a_file_in_order_and_say_how_far_they_are(addressed, ring, tmp_path, monkeypatch):
    monkeypatch.setattr("ring_jax.cli.commands._SECONDS_BETWEEN_COUNTS", 0)
    file = tiny.write_jsonl(tmp_path / "q.jsonl", [{"question": question} for question in QUESTIONS.values()])
    status, out, err = ring(
        "search", addressed.folder.root, "--file", file, "--json", "--top=1", "--gin.Search.width=1"
    )
    rows = [*map(json.loads, out.splitlines())]
    assert (status, [row["passages"][0]["source"] for row in rows]) == (0, [*QUESTIONS])
    assert "Still working: 1 of 14 questions, 0:0" in err
    assert ring("search", addressed.folder.root, "--top", 1, QUESTIONS["tarn"])[1].startswith("1. Tarn (word for word")
    assert "--top must be" in ring("search", addressed.folder.root, "Why?", "--top=0")[2]


def test_info_lists_what_was_bound_and_not_what_was_filled_in(addressed):
    changed = info(addressed.folder.root)["changed"]
    assert (changed["cpt.steps"], "cpt.rows" in changed, "sft.steps" in changed) == (60, False, False)


def test_later_stages_store_only_what_they_change(addressed):
    cpt, sft = (ring_jax.load(addressed.folder.root, stage=stage).memories[0] for stage in ("cpt", "sft"))
    assert np.array_equal(cpt.address_table.addresses[...], sft.address_table.addresses[...])

    def size(stage):
        return sum(
            file.stat().st_size
            for file in pathlib.Path(addressed.folder.checkpoints(stage)).rglob("*")
            if file.is_file()
        )

    experts = cpt.model.upper.experts
    assert size("cpt") < 0.6 * sum(
        x.nbytes for x in jax.tree.leaves((experts.memory_up, experts.memory_down, cpt.address_table))
    )
    assert max(size("sft"), size("rl")) < 0.7 * size("cpt")


@pytest.mark.slow
def test_a_run_that_is_stopped_while_it_mends_resumes_to_the_same_bits_and_names_what_is_left(
    base_folder, corpus, tmp_path, monkeypatch, capsys
):
    def train(name):
        brief = [*SETTINGS, "CPT.steps = 12", "Addressing.repair_steps = 8", "CPT.required_gain = 0"]
        return ring_jax.train(corpus, base_folder, tmp_path / name, gin_params=brief)

    whole, said = train("whole"), capsys.readouterr().err
    left = info(tmp_path / "whole")["corpora"]["main"]["recital"]
    assert left["recited"] < left["units"] and repr(left["documents_with_errors"][0]) in said
    assert said.index("This should take about") < said.index("Recited word for word")
    unverified = [key for key, source in zip(QUESTIONS, sources(whole, width=1), strict=True) if not source]
    assert set(unverified) == set(left["documents_with_errors"]) & QUESTIONS.keys()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Monitor, "step_done", lambda _, step, __: step == 13 and signal.raise_signal(signal.SIGTERM))
        train("stopped")
    assert 12 < info(tmp_path / "stopped")["steps_saved"] < 20
    assert bits(train("stopped")) == bits(whole)


def test_a_branch_stands_alone_and_keeps_its_parents_recipe(addressed, copy, tmp_path):
    with pytest.raises(ring_jax.RingError, match=r"SFT\.epochs belongs to the paper recipe"):
        ring_jax.train(out=tmp_path / "branch", start_from=f"{copy}:cpt", gin_params=["SFT.epochs = 3"])
    branch = ring_jax.train(out=tmp_path / "branch", start_from=f"{copy}:cpt")
    shutil.rmtree(copy)
    assert bits(ring_jax.load(tmp_path / "branch")) == bits(branch) == bits(addressed)


def test_a_damaged_later_stage_is_trained_again_whatever_search_is_bound(addressed, copy, base_folder, corpus):
    [checkpoint] = (copy / "checkpoints" / "sft").iterdir()
    shutil.rmtree(checkpoint / "learned")
    again = ring_jax.train(corpus, base_folder, copy, gin_params=[*SETTINGS, "Search.hops = 1"])
    assert bits(again) == bits(ring_jax.load(copy)) == bits(addressed)


def test_a_lost_part_is_named(copy, ring):
    shutil.move(copy / "checkpoints" / "cpt", copy / "aside")
    assert "checkpoints/cpt/" in ring("ask", copy, "Why?")[2]
    (copy / "checkpoints" / "directory.npz").write_bytes(b"PK")
    assert "directory.npz is missing or damaged" in ring("ask", copy, "Why?")[2]


@pytest.mark.slow
@pytest.mark.parametrize("into", [None, "main"])
def test_an_added_corpus_is_searched_with_the_first_and_overrules_it(addressed, copy, tmp_path, into):
    shutil.rmtree(copy / "data")
    rows = [
        {"id": "o", "title": "Orvale", "text": "Orvale mines red gold."},
        {"id": "w", "text": "Wexmoor sells pears."},
    ]
    grown = ring_jax.add(copy, tiny.write_jsonl(tmp_path / "news.jsonl", rows), "news", into=into)
    assert sources(grown, width=1) == [*QUESTIONS]
    answers = grown.ask_all(["Who sells pears?", "What does Orvale mine?"], hops=1, threshold=0)
    assert [answer.source for answer in answers] == ["news:w", "news:o"]
    if not into:
        ring_jax.forget(copy, "news")
        assert bits(ring_jax.load(copy)) == bits(addressed)
    assert jax.tree.all(jax.tree.map(np.array_equal, grown.memories[-1].adapter, addressed.memories[0].adapter))


def test_a_plan_counts_experts_and_tables_for_a_number_of_units(ring, base_folder):
    small, large = (
        json.loads(ring("plan", "--base", base_folder, "--tpu=v5e-16", "--json", "--units", units)[1])["capacity"]
        for units in (100, 1_600_000)
    )
    assert (small["experts"], small["least_chips"], large["finder_parameters"]) == (1, 1, 1_600_000 * 384)
    assert large["experts"] > 1000 and large["least_chips"] > 1


def test_a_long_silence_is_broken_with_the_step_that_is_under_way_and_its_time_left(monkeypatch, capsys):
    monkeypatch.setattr(console, "_LONGEST_SILENCE", 0)

    def heard():
        capsys.readouterr()
        for _ in range(300):
            time.sleep(0.1)
            if said := capsys.readouterr().err:
                return said

    with console.never_silent(), console.doing("compiling"):
        with console.doing("fitting", 40, "units") as work:
            work.done, work.began = 10, work.began - 600
            assert heard().startswith("Still fitting: 10 of 40 units, 0:30:")
        assert heard().startswith("Still compiling.")


def test_a_base_that_cannot_fit_is_refused_before_its_weights_are_read(ring, corpus, tmp_path):
    huge = {"model_type": "llama", "vocab_size": 10**5, "hidden_size": 2**15, "intermediate_size": 2**17}
    (tmp_path / "config.json").write_text(json.dumps(huge | {"num_hidden_layers": 400, "num_attention_heads": 64}))
    status, _, err = ring("train", "--corpus", corpus, "--base", tmp_path, "--out", tmp_path / "run")
    assert (status, "needs at least" in err, (tmp_path / "run").exists()) == (2, True, False)
