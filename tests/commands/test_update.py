"""`ring update` and `ring forget --document`. The tiny base model's likelihoods are noise, so searches are one wide."""

import json
import pathlib
import shutil
import signal

import jax
import numpy as np
import pytest

import ring_jax
from ring_jax import loading
from ring_jax.commands.info import info
from ring_jax.run.checkpoints import learned
from ring_jax.search.rehearsal import rehearse
from ring_jax.training.monitor import Monitor
from tests import tiny
from tests.run.store_run import STORED

CHANGED = {"orvale": "Orvale mines red gold.", "wex": "Wexmoor sells pears.", "tarn": None}


def edited(corpus, path, texts):
    rows = {row["id"]: row for row in map(json.loads, corpus.read_text().splitlines())}
    rows |= {key: rows.get(key, {"id": key}) | {"text": text} for key, text in texts.items()}
    return tiny.write_jsonl(path, [row for row in rows.values() if row["text"]])


def everything(run):
    """All that the run can be led to recite."""
    ring = ring_jax.load(run)
    return {unit.content for one in ring.memories for unit in rehearse(one, 1000, 0)}, ring


def files(run):
    return {path: path.read_bytes() for path in pathlib.Path(run).rglob("*") if path.is_file()}


def source(ring, question):
    return next((found.source for found in ring.search(question, top=1, width=1)), None)


@pytest.fixture
def run(addressed, tmp_path):
    return shutil.copytree(addressed.folder.root, tmp_path / "run")


@pytest.fixture(scope="module")
def updated(addressed, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("updated")
    run, newer = shutil.copytree(addressed.folder.root, folder / "run"), edited(corpus, folder / "new.jsonl", CHANGED)
    shutil.rmtree(run / "data")
    return run, newer, ring_jax.update(run, newer)


def test_an_update_learns_what_is_new_drops_what_is_old_and_changes_no_expert(addressed, updated):
    run, newer, changes = updated
    assert (changes.new, changes.changed, changes.gone, changes.unchanged) == (("wex",), ("orvale",), ("tarn",), 14)
    recited, ring = everything(run)
    assert recited == {json.loads(line)["text"] for line in newer.read_text().splitlines()}
    assert len(ring.memories[0].directory.lengths) == len(recited) == info(run)["corpora"]["main"]["units"]
    asked = ("Who sells pears?", "What does Orvale mine?", "Who wears yellow hats?", "blue salt", "moth eating copper")
    assert [source(ring, question) for question in asked] == ["wex", "orvale", None, None, "brindle"]
    assert jax.tree.all(jax.tree.map(np.array_equal, learned(ring.memory.model), learned(addressed.memory.model)))
    assert not any(b"pears" in content for content in files(run).values())


def test_with_no_change_or_in_a_dry_run_nothing_is_written(updated, corpus, ring):
    run, newer, _ = updated
    before = files(run)
    status, out, err = ring("update", run, "--corpus", newer)
    assert (status, "0 new, 0 changed, 0 gone, 16 unchanged" in out, "up to date" in err) == (0, True, True)
    status, out, _ = ring("update", run, "--corpus", corpus, "--dry-run", "--json")
    assert json.loads(out) == {"new": ["tarn"], "changed": ["orvale"], "gone": ["wex"], "unchanged": 14}
    assert files(run) == before


def test_going_back_needs_no_training_and_erases_what_an_update_brought(addressed, updated, corpus, tmp_path, capsys):
    run = shutil.copytree(updated[0], tmp_path / "run")
    ring_jax.update(run, corpus)
    assert "for 0 new units" in capsys.readouterr().err
    [memory] = ring_jax.load(run).memories
    assert jax.tree.all(jax.tree.map(np.array_equal, memory.index.addresses, addressed.memories[0].index.addresses))
    assert info(run)["corpora"]["main"]["withheld"] == 0


def test_a_stopped_update_leaves_the_run_as_it_was_and_resumes_to_the_same_bits(run, updated, monkeypatch, capsys):
    before = (run / "run.json").read_text()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Monitor, "step_done", lambda _, step, __: step == 5 and signal.raise_signal(signal.SIGTERM))
        ring_jax.update(run, updated[1])
    assert ((run / "run.json").read_text(), source(ring_jax.load(run), "blue salt")) == (before, "orvale")
    ring_jax.update(run, updated[1])
    assert "Resuming" in capsys.readouterr().err
    assert [*files(run / "updates").values()] == [*files(updated[0] / "updates").values()]


def test_a_forgotten_document_is_not_recalled_and_is_said_to_remain(run, ring, corpus, base_folder, tmp_path):
    status, out, err = ring("forget", run, "--document", "tarn", "--document", "main:inv234")
    assert (status, "weights still hold its text" in err, "2 old unit(s)" in out) == (0, True, True)
    recited, loaded = everything(run)
    assert len(recited) == 14 and tiny.DOCUMENTS["Tarn"] not in recited and source(loaded, "yellow hats") is None
    assert "forgotten already" in ring("forget", run, "--document", "tarn")[2]
    status, _, err = ring("forget", run, "--document", "brindel")
    assert (status, "Did you mean 'brindle'?" in err) == (2, True)
    assert "STILL HOLD TEXT" in ring("share", run, tmp_path / "shared")[2]
    assert "would undo" in ring("train", "--from", f"{run}:cpt", "--out", tmp_path / "branch")[2]
    assert source(ring_jax.train(corpus, base_folder, run, gin_params=tiny.IN_TWO_EXPERTS), "yellow hats") is None
    assert "'tarn' was forgotten" in ring("update", run, "--corpus", corpus, "--dry-run")[2]


@pytest.mark.slow
def test_erasing_trains_what_is_left_with_no_files_and_keeps_the_reader(addressed, updated, tmp_path):
    run = shutil.copytree(updated[0], tmp_path / "run")
    before, _ = everything(run)
    ring_jax.forget(run, documents="brindle", erase=True)
    recited, ring = everything(run)
    assert recited == before - {tiny.DOCUMENTS["Brindle"]} and source(ring, "Who sells pears?") == "wex"
    assert not (run / "checkpoints").exists() and not [*(run / "updates").iterdir()]
    assert not any(word in content for content in files(run).values() for word in (b"chimneys", b"salt", b"herons"))
    assert info(run)["corpora"]["main"]["withheld"] == 0
    assert jax.tree.all(jax.tree.map(np.array_equal, ring.memory.reader, addressed.memory.reader))
    assert ring_jax.update(run, updated[1], dry_run=True).new == ("brindle",)


def test_a_run_that_changes_while_it_is_being_opened_is_read_again(run, monkeypatch):
    catalogs = loading.corpora.catalogs

    def late(folder, manifest):
        monkeypatch.undo()
        ring_jax.forget(run, documents="tarn")
        return catalogs(folder, manifest)

    monkeypatch.setattr(loading.corpora, "catalogs", late)
    assert ring_jax.load(run).memory.shape.units == 15


def test_text_that_was_left_in_earlier_experts_is_still_counted(run):
    manifest = json.loads((run / "run.json").read_text())
    manifest["corpora"]["main"] |= {"withheld": 3, "residue": 3}  # As `add --into` leaves it.
    (run / "run.json").write_text(json.dumps(manifest))
    ring_jax.forget(run, documents="tarn")
    assert info(run)["corpora"]["main"]["withheld"] == 4


def test_what_would_delete_the_experts_by_mistake_is_refused(run, ring, tmp_path):
    rows = [{"id": f"other{number}", "text": f"Other {number}."} for number in range(20)]
    status, _, err = ring("update", run, "--corpus", tiny.write_jsonl(tmp_path / "other.jsonl", rows))
    assert (status, "in common" in err) == (2, True)


def test_a_run_of_the_papers_recipe_shows_nothing_unverified_once_it_has_forgotten(trained, tmp_path):
    run, question = shutil.copytree(trained.folder.root, tmp_path / "run"), "What do Brindle moths eat?"
    assert trained.ask(question).source == trained.ask(question, single_pass=True).source == "brindle"
    ring_jax.forget(run, documents=["brindle"])
    ring, shown = ring_jax.load(run), []
    shown += [ring.ask(question, watch=shown.append, single_pass=one) for one in (False, True)]
    assert "copper" not in repr([shown, ring.search(question, top=8)])
    assert ring.ask("What does Orvale mine?").source == "orvale"


@pytest.mark.slow
def test_a_released_run_is_updated_by_training_its_experts_again_with_its_questions(tmp_path, inputs):
    shutil.unpack_archive(STORED / "format2.zip", tmp_path)
    run, newer = tmp_path / "run", edited(inputs["corpus"], tmp_path / "new.jsonl", CHANGED)
    assert ring_jax.update(run, newer, base=tmp_path / "base", gin_params=["STEPS = 0"]).changed == ("orvale",)
    held = info(run)["corpora"]
    assert ([*held], held["main"]["units"], held["main"]["train"] + held["main"]["validation"]) == (
        ["main", "more"],
        4,
        2,
    )
    assert not ring_jax.update(run, newer)
