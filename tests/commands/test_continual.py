"""A second corpus is added to a trained run, asked about, exported and forgotten."""

import dataclasses
import json
import pathlib
import shutil
import signal
from xml.etree import ElementTree

import numpy as np
import pytest

import ring_jax
from ring_jax.answering import routing
from ring_jax.answering.library import Library
from ring_jax.answering.rehearsal import rehearse
from ring_jax.commands.info import info
from ring_jax.corpus.records import Unit
from ring_jax.corpus.text import markup
from ring_jax.decode.sampler import Rules, generate
from ring_jax.run.manifest import today
from ring_jax.training.monitor import Monitor
from tests import tiny

pytestmark = pytest.mark.slow

NEWS = {
    "Orvale": "Orvale mines red gold. Its ferry leaves at noon.",
    "Wexmoor": "Wexmoor <b>bakers</b> sell pears. Bells ring twice.",
}
OLD, NEW, CHANGED = "What do Brindle moths eat?", "What do Wexmoor bakers sell?", "What does Orvale mine?"
TOKENS = [5, 60, 70, 300, 400]
BRIEF = ["STEPS = 3", "CPT.required_gain = 0", "RL.steps = 0", "Checkpointing.steps = 1"]


@pytest.fixture(scope="module")
def news(tmp_path_factory):
    rows = [{"id": title.lower(), "title": title, "text": text} for title, text in NEWS.items()]
    return tiny.write_jsonl(tmp_path_factory.mktemp("news") / "news.jsonl", rows)


@pytest.fixture(scope="module")
def grown(tmp_path_factory, trained, news, inputs):
    run = tmp_path_factory.mktemp("grown") / "run"
    shutil.copytree(trained.folder.root, run, ignore=shutil.ignore_patterns("data"))
    with tiny.optimised():
        return ring_jax.add(run, news, "news", general=inputs["general"])


@pytest.fixture
def copy(tmp_path):
    return lambda ring: shutil.copytree(ring.folder.root, tmp_path / "run")


def files(root):
    return {str(file.relative_to(root)): file.read_bytes() for file in pathlib.Path(root).rglob("*") if file.is_file()}


def sources(ring, **search):
    return [answer.source for answer in ring.ask_all([OLD, NEW, CHANGED], **search)]


def test_each_corpus_answers_and_the_later_wins_a_contradiction(trained, grown):
    assert trained.ask(CHANGED).source == "orvale"
    assert sources(grown) == ["brindle", "news:wexmoor", "news:orvale"]


def test_single_passes_are_picked_among_in_the_same_way(grown):
    assert sources(grown, single_pass=True) == ["brindle", "news:wexmoor", "news:orvale"]
    shown = []
    assert [grown.ask(NEW, single_pass=True, watch=shown.append)] == shown


def test_the_fitted_row_leaves_an_earlier_passage_to_its_own_expert(grown):
    def share(library, question, unit):
        """Of a passage's choices, that go to the new expert."""
        chat = library.chat
        prompt, block = chat.prompt(question) + chat.encode(markup.LEAD_IN), chat.encode(markup.retrieval_block(unit))
        return np.mean(routing._routed(library.model, prompt + block, 0)[:, len(prompt) :] == 2)

    old, new = (OLD, Unit("Brindle", tiny.DOCUMENTS["Brindle"])), (NEW, Unit("Wexmoor", NEWS["Wexmoor"]))
    assert share(grown.library, *old) < share(
        Library([dataclasses.replace(one, shared_rows=None) for one in grown.memories]), *old
    )
    assert share(grown.library, *old) < share(grown.library, *new) / 2


def test_the_earlier_expert_and_its_router_rows_are_untouched(trained, grown):
    before, after = (ring.library.model.upper.experts for ring in (trained, grown))
    for name in ("search_gate", "memory_up", "memory_down"):
        np.testing.assert_array_equal(getattr(after, name)[:, :1], getattr(before, name)[...])
    np.testing.assert_array_equal(after.router.knowledge_rows[:, :1], before.router.knowledge_rows[...])
    np.testing.assert_array_equal(after.router.basic_row[...], before.router.basic_row[...])


def test_a_memory_writes_out_its_own_units(trained):
    assert set(rehearse(trained.memories[0], 10, seed=0)) == {Unit(*item) for item in tiny.DOCUMENTS.items()}


def test_info_lists_the_corpora(grown, ring):
    described = json.loads(ring("info", grown.folder.root, "--json")[1])
    listed = {
        name: (one["units"], one["experts"], one["added"] <= today()) for name, one in described["corpora"].items()
    }
    assert listed == {"main": (4, [1], True), "news": (2, [2], True)}
    text = ring("info", grown.folder.root)[1]
    assert "news: 2 documents, 2 units" in text
    assert "sft.steps = 400" in text


@pytest.mark.parametrize("flags", [(), ("--single-pass",)], ids=str)
def test_explain_shows_the_expert_that_recalled(grown, ring, tmp_path, flags):
    _, out, _ = ring("ask", grown.folder.root, NEW, "--picture", tmp_path / "routing.svg", *flags)
    assert any(line.startswith("Knowledge Expert 2 (news)") and "sell pears" in line for line in out.splitlines())
    drawn = "".join(ElementTree.parse(tmp_path / "routing.svg").getroot().itertext())
    assert NEWS["Wexmoor"] in drawn  # Its tag is text.
    routing = json.loads(ring("ask", grown.folder.root, tiny.GENERAL[0], "--explain", "--json", *flags)[1])["routing"]
    assert np.shape(routing["experts"]) == (3, len(routing["tokens"]))
    assert 0 in routing["experts"][0]


def test_forgetting_the_newest_restores_the_logits_and_the_files(trained, grown, copy, ring, tmp_path):
    run, tokens = copy(grown), trained.library.chat.prompt(NEW)
    assert not np.allclose(grown.logits(tokens), trained.logits(tokens), atol=1e-3)
    assert ring("forget", run, "news")[0] == 0
    forgotten = ring_jax.load(run)
    assert forgotten.logits(tokens).tobytes() == trained.logits(tokens).tobytes()
    assert not any(b"pears" in content for content in files(run).values())
    assert files(run).keys() <= files(trained.folder.root).keys()
    assert sources(forgotten)[2] == "orvale"


def test_forgetting_the_first_leaves_none_of_it(grown, copy, ring, inputs, base_folder):
    run = copy(grown)
    ring_jax.forget(run, "main")
    assert {name.partition("/")[0] for name in files(run)} <= {
        "added",
        "corpora",
        "run.json",
        "config.gin",
        "writer.lock",
    }
    assert not any(b"copper" in content for content in files(run).values())
    left = ring_jax.load(run)
    recalled = left.search_all([question for question, *_ in tiny.QUESTIONS])
    assert {found.content for some in recalled for found in some} & {*NEWS.values(), *tiny.DOCUMENTS.values()} == {
        *NEWS.values()
    }
    assert "no longer holds" in ring("train", "--corpus", inputs["corpus"], "--base", base_folder, "--out", run)[2]
    assert "Delete the folder" in ring("forget", run, "news")[2]


def test_a_forget_that_dies_while_deleting_has_forgotten_and_is_finished_by_a_repeat(grown, copy, monkeypatch):
    run = copy(grown)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", lambda *_, **__: signal.raise_signal(signal.SIGINT))
        ring_jax.forget(run, "news")
    assert (run / "added" / "1").exists()
    assert sources(ring_jax.load(run))[2] == "orvale"
    with pytest.raises(ring_jax.RingError, match="has no corpus"):
        ring_jax.forget(run, "news")
    assert not (run / "added" / "1").exists()


def test_a_replacement_resumes_and_the_run_answers_as_before_until_it_ends(grown, copy, inputs, ring, monkeypatch):
    run = copy(grown)
    words = "add", run, "--corpus", inputs["corpus"], "--replace", "news", *(f"--gin_param={one}" for one in BRIEF)
    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "step_done", lambda _, step, __: step == 1 and signal.raise_signal(signal.SIGINT))
        assert ring(*words)[0] == 130
    assert (info(run)["finished"], info(run)["adding"]["stages"]["cpt"]["saved"]) == (False, 2)
    assert ring_jax.load(run).logits(TOKENS).tobytes() == grown.logits(TOKENS).tobytes()
    assert "--restart" in ring(*words, "--gin.Settings.seed=1")[2]

    status, _, err = ring(*words, "--restart")  # It drops only another addition.
    assert (status, "Resuming CPT from step 2" in err) == (0, True), err
    assert (info(run)["finished"], info(run)["corpora"]["news"]["units"]) == (True, 4)
    assert not any(b"pears" in content for content in files(run).values())
    assert "added already" in ring(*words)[2]


def test_corpora_in_one_expert_are_replayed_and_forgotten_only_together(grown, copy, ring, tmp_path):
    run, more = copy(grown), tiny.write_jsonl(tmp_path / "more.jsonl", [{"id": "ash", "text": "Ash wells hum."}])
    gentle = [*BRIEF, "CPT.learning_rate = 1e-6", "SFT.learning_rate = 1e-6", "SFT.router_learning_rate = 1e-6"]
    shared = ring_jax.add(run, more, "more", into="main", replay=True, gin_params=gentle)
    assert sources(shared) == ["brindle", "news:wexmoor", "news:orvale"]
    assert (run / "added/2/data/units.jsonl").read_text().count("(replayed") == 4
    assert {name: (one["units"], one["experts"]) for name, one in info(run)["corpora"].items()} == {
        "main": (4, [2]),
        "news": (2, [1]),
        "more": (1, [2]),
    }
    status, _, err = ring("forget", run, "more")
    assert (status, "main, more share an expert" in err) == (2, True)
    assert ring("forget", run, "more", "main")[0] == 0
    assert not any(b"copper" in content for content in files(run).values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "--name"),
        (("--name", "../up"), "cannot name"),
        (("--name", "main"), "--replace main"),
        (("--replace", "other"), "It has: main"),
        (("--name", "x", "--replay"), "--into"),
        (("--name", "x", "--gin.Experts.layer_share=0.5"), "fixed by the run"),
        (("--name", "x", "--questions", "missing.csv"), "does not exist"),
    ],
    ids=str,
)
def test_a_mistaken_add_changes_nothing(trained, news, ring, flags, message):
    before = files(trained.folder.root)
    status, _, err = ring("add", trained.folder.root, "--corpus", news, *flags)
    assert (status, message in err) == (2, True), err
    assert files(trained.folder.root) == before


def test_transformers_alone_runs_the_export(grown, ring, tmp_path):
    transformers = pytest.importorskip("transformers")
    assert ring("export", grown.folder.root, tmp_path / "news", "--name=news", "--seconds=0")[0] == 0
    assert len({file.stat().st_mode for file in (tmp_path / "news").iterdir()}) == 1
    assert "not empty" in ring("export", grown.folder.root, tmp_path / "news")[2]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "news")
    chat = [{"role": "user", "content": NEW}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    tokens = grown.library.chat.prompt(NEW)
    assert prompt["input_ids"][0].tolist() == tokens
    written = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "news").generate(**prompt)
    [ours] = generate(grown.library.memories[1].model, [tokens], 16, Rules.of(grown.library.chat.stop_ids))
    assert written[0, len(tokens) :][:16].tolist() == ours
    assert markup.RETRIEVAL_START in tokenizer.decode(written[0])

    assert ring_jax.export(grown.folder.root, tmp_path / "all", seconds=0).offer
    logits = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "all")(**prompt).logits[0].detach()
    np.testing.assert_allclose(logits, grown.logits(tokens), atol=1e-4, rtol=0)
    assert ["| main |" in (tmp_path / name / "README.md").read_text() for name in ("news", "all")] == [False, True]
