"""`ring update` and `ring forget --document`. The tiny base model's likelihoods are noise, so searches are one wide."""

import json
import pathlib
import shlex
import shutil
import signal

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import ring_jax
from ring_jax import loading
from ring_jax.answering.rehearsal import rehearse
from ring_jax.commands.info import info
from ring_jax.corpus.records import Unit
from ring_jax.corpus.store.forgotten import Sieve, record_of
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.data.directory import unit_tokens
from ring_jax.model import grids
from ring_jax.run.checkpoints import learned
from ring_jax.training.monitor import Monitor
from tests import tiny
from tests.run.store_run import STORED

CHANGED = {"orvale": "Orvale mines red gold.", "wex": "Wexmoor sells pears.", "tarn": None}


def edited(corpus, path, texts):
    rows = {row["id"]: row for row in map(json.loads, corpus.read_text().splitlines())}
    rows |= {key: rows.get(key, {"id": key}) | {"text": text} for key, text in texts.items()}
    return tiny.write_jsonl(path, [row for row in rows.values() if row["text"]])


def everything(run, **options):
    """All that the run can be led to recite."""
    ring = ring_jax.load(run, **options)
    return {unit.content for one in ring.memories for unit in rehearse(one, 1000, 0)}, ring


def files(run):
    return {path: path.read_bytes() for path in pathlib.Path(run).rglob("*") if path.is_file()}


def traces(run, *words):
    return [path for path, content in files(run).items() if any(word in content for word in words)]


def number_of(ring, document):
    return [unit.source for unit in Prepared(ring.folder.prepared).units].index(document)


def assert_rows_are_gone(first, run, document):
    """It reads every stored array, with no help from the run's own files."""
    [memory], number = first.memories, number_of(first, document)
    grid = grids.of_addresses(memory.address_table.addresses.shape[1])
    addresses = np.asarray(grid.counted(memory.address_table.addresses[...]))
    rows = [addresses[piece] for piece in memory.directory.pieces_of(number)]
    stored = [x for path in run.rglob("learned") for x in jax.tree.leaves(ocp.StandardCheckpointer().restore(path))]
    tables = [np.asarray(x) for x in stored if x.ndim == 2]
    assert any(np.array_equal(row, addresses[memory.directory.starts[1]]) for table in tables for row in table)
    assert not [row for row in rows for table in tables if table.shape[1] == len(row) and (table == row).all(1).any()]
    left = {
        token for unit in rehearse(ring_jax.load(run).memories[0], 99, 0) for token in unit_tokens(memory.chat, unit)
    }
    assert all({*np.load(path)["vocabulary"]} == left for path in run.rglob("directory.npz"))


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
    assert jax.tree.all(jax.tree.map(np.array_equal, learned(ring.library.model), learned(addressed.library.model)))
    assert not any(b"pears" in content for content in files(run).values())


def test_with_no_change_or_in_a_dry_run_nothing_is_written(updated, corpus, ring):
    run, newer, _ = updated
    before = files(run)
    status, out, err = ring("update", run, "--corpus", newer)
    assert (status, "0 new, 0 changed, 0 gone, 16 unchanged" in out, "up to date" in err) == (0, True, True)
    status, out, _ = ring("update", run, "--corpus", corpus, "--dry-run", "--json")
    assert json.loads(out) == {"new": ["tarn"], "changed": ["orvale"], "gone": ["wex"], "unchanged": 14} | {
        "forgotten": [],
        "unreadable": [],
    }
    assert files(run) == before


def test_a_stopped_update_leaves_the_run_as_it_was_and_resumes_to_the_same_bits(run, updated, monkeypatch, capsys):
    before = (run / "run.json").read_text()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Monitor, "step_done", lambda _, step, __: step == 5 and signal.raise_signal(signal.SIGTERM))
        ring_jax.update(run, updated[1])
    assert ((run / "run.json").read_text(), source(ring_jax.load(run), "blue salt")) == (before, "orvale")
    ring_jax.update(run, updated[1])
    assert "Resuming" in capsys.readouterr().err
    resumed, whole = (ring_jax.load(one).memories[0].address_table for one in (run, updated[0]))
    assert jax.tree.all(jax.tree.map(np.array_equal, resumed, whole)) and not files(run / "updates")


def test_an_update_leaves_nothing_of_the_old_text_but_in_the_experts(addressed, run, updated, chat):
    ring_jax.update(run, updated[1])
    assert not traces(run, b"herons", b"blue salt") and traces(run, b"pears")
    assert_rows_are_gone(addressed, run, "tarn")
    assert info(run)["corpora"]["main"]["withheld"] == 2


def test_forgetting_takes_the_text_and_rows_at_once_and_can_put_the_training_off(
    addressed, run, ring, corpus, base_folder, tmp_path
):
    status, out, err = ring("forget", run, "--document", "tarn", "--document", "main:inv234", "--no-erase")
    assert (status, "not be recalled again" in err, "2 old unit(s)" in out) == (0, True, True)
    recited, loaded = everything(run)
    assert len(recited) == 14 and tiny.DOCUMENTS["Tarn"] not in recited and source(loaded, "yellow hats") is None
    assert not traces(run, b"herons", b"INV100234", b"tarn")
    assert_rows_are_gone(addressed, run, "tarn")
    assert jax.tree.all(jax.tree.map(np.array_equal, learned(loaded.library.model), learned(addressed.library.model)))
    assert "forgotten already" in ring("forget", run, "--document", "tarn", "--no-erase")[2]
    status, _, err = ring("forget", run, "--document", "brindel")
    assert (status, "Did you mean 'brindle'?" in err) == (2, True)
    assert "would undo" in ring("train", "--from", f"{run}:cpt", "--out", tmp_path / "branch")[2]
    assert source(ring_jax.train(corpus, base_folder, run, gin_params=tiny.IN_TWO_EXPERTS), "yellow hats") is None


@pytest.mark.parametrize("command", ["forget", "share", "export"])
def test_only_the_expert_that_held_a_document_is_trained_again(addressed, run, base_folder, tmp_path, command):
    before, _ = everything(run)
    shutil.rmtree(run / "data") if command == "share" else None
    ring_jax.forget(run, documents="tarn", erase=None if command == "forget" else False)
    if command == "share":
        ring_jax.share(run, run := tmp_path / "shared")
    elif command == "export":
        ring_jax.export(run, tmp_path / "exported", seconds=0)
    recited, ring = everything(run, base=base_folder)
    assert recited == before - {tiny.DOCUMENTS["Tarn"]} and info(run)["corpora"]["main"]["withheld"] == 0
    holder = addressed.memories[0].directory.experts[number_of(addressed, "tarn")]
    old, new = (np.asarray(one.library.model.upper.experts.memory_down[...]) for one in (addressed, ring))
    same = [[np.array_equal(old[:, i], new[:, j]) for j in range(2)] for i in range(2)]
    assert (any(same[holder - 1]), any(same[2 - holder])) == (False, True)
    assert not traces(run, b"herons") and not files(run / "updates")


def test_what_an_update_brought_leaves_no_token_behind_and_needs_no_erasing(addressed, run, corpus, tmp_path, capsys):
    ring_jax.update(run, edited(corpus, tmp_path / "new.jsonl", {"wex": "Zq#%@ sells pears."}))
    assert len(ring_jax.load(run).memories[0].directory.vocabulary) > len(addressed.memories[0].directory.vocabulary)
    ring_jax.forget(run, documents="wex")
    assert "nothing to train" in capsys.readouterr().err
    [memory], [first] = ring_jax.load(run).memories, addressed.memories
    assert np.array_equal(memory.directory.vocabulary, first.directory.vocabulary)
    assert jax.tree.all(jax.tree.map(np.array_equal, memory.address_table, first.address_table))


def test_a_forgotten_document_stays_out_under_any_name_until_it_is_taken_back(run, corpus, tmp_path, ring):
    ring_jax.forget(run, documents="tarn", erase=False)
    before = files(run)
    assert (ring_jax.update(run, corpus).forgotten, files(run) == before) == (("tarn",), True)
    spaced = tiny.DOCUMENTS["Tarn"].replace(" ", "  ")
    renamed = edited(corpus, tmp_path / "renamed.jsonl", {"tarn": None, "fete": spaced})
    status, out, _ = ring("update", run, "--corpus", renamed)
    assert (status, "forgotten  fete" in out, "--unforget" in out, traces(run, b"herons")) == (0, True, True, [])
    assert "no document 'quill' that was forgotten" in ring("update", run, "--corpus", renamed, "--unforget=quill")[2]
    assert ring_jax.update(run, renamed, unforget="fete").new == ("fete",)
    assert source(ring_jax.load(run), "yellow hats") == "fete" and not ring_jax.update(run, renamed).forgotten


def test_forgetting_says_where_the_copies_are(run, corpus, tmp_path, ring):
    ring_jax.update(run, edited(corpus, tmp_path / "new.jsonl", {"copy": tiny.DOCUMENTS["Tarn"]}))
    _, _, err = ring("forget", run, "--document", "tarn", "--no-erase")
    assert "not be recalled" not in err and "copy: 1 passage" in err
    command = shlex.split(next(line for line in err.splitlines() if line.startswith("  ring forget")))
    assert "not be recalled again" in ring(*command[1:], "--no-erase")[2] and not traces(run, b"herons")


def test_a_file_that_cannot_be_read_is_not_a_deleted_document(base_folder, tmp_path):
    (docs := tmp_path / "docs").mkdir()
    (docs / "shelf").mkdir()
    for name, title in {"a.md": "Orvale", "b.md": "Tarn", "shelf/c.md": "Quill"}.items():
        (docs / name).write_text(tiny.DOCUMENTS[title])
    ring_jax.train(docs, base_folder, run := tmp_path / "run", stages="cpt", gin_params=tiny.IN_TWO_EXPERTS)
    before = files(run)
    (docs / "b.md").unlink(), shutil.rmtree(docs / "shelf")
    for name in ("b.md", "shelf"):
        (docs / name).symlink_to(tmp_path / "unmounted")
    changes = ring_jax.update(run, docs)
    assert (changes.unreadable, bool(changes), files(run) == before) == (("b.md", "shelf/c.md"), False, True)
    (docs / "b.md").unlink()
    assert ring_jax.update(run, docs).gone == ("b.md",)
    assert everything(run)[0] == {tiny.DOCUMENTS["Orvale"], tiny.DOCUMENTS["Quill"]}


def test_an_update_writes_no_text_to_the_temporary_folder(run, updated, monkeypatch):
    monkeypatch.setattr("tempfile.mkdtemp", lambda *_, **__: pytest.fail("It made a temporary folder."))
    assert ring_jax.update(run, updated[1], dry_run=True).changed == ("orvale",)


@pytest.mark.slow
def test_a_run_that_format_3_revised_is_swept_and_erased_before_it_is_shared(tmp_path):
    shutil.unpack_archive(STORED / "format3-revised.zip", tmp_path)
    run, base, out = tmp_path / "run", tmp_path / "base", tmp_path / "shared"
    before = {unit.content for unit in rehearse(ring_jax.load(run, base=base).memories[0], 100, 0)}
    assert before == {*(tiny.DOCUMENTS[name] for name in ("Brindle", "Quill")), "Orvale mines red gold."}
    assert traces(run, b"herons")
    ring_jax.share(run, out, base=base)
    [memory] = ring_jax.load(out, base=base).memories
    units = rehearse(memory, 100, 0)
    assert {unit.content for unit in units} == before and not traces(run, b"herons", b"blue salt")
    assert {*memory.directory.vocabulary} == {token for unit in units for token in unit_tokens(memory.chat, unit)}
    assert ring_jax.update(run, tiny.write_inputs(tmp_path / "old")["corpus"], dry_run=True).forgotten == ("tarn",)


def test_a_run_that_changes_while_it_is_being_opened_is_read_again(run, monkeypatch):
    catalogs = loading.corpora.catalogs

    def late(folder, manifest):
        monkeypatch.undo()
        ring_jax.forget(run, documents="tarn", erase=False)
        return catalogs(folder, manifest)

    monkeypatch.setattr(loading.corpora, "catalogs", late)
    assert ring_jax.load(run).library.shape.units == 15


def test_text_that_was_left_in_earlier_experts_is_still_counted(run):
    manifest = json.loads((run / "run.json").read_text())
    manifest["corpora"]["main"] |= {"withheld": 3, "holders": [1, 2]}  # As `add --into` leaves it.
    (run / "run.json").write_text(json.dumps(manifest))
    ring_jax.forget(run, documents="tarn", erase=False)
    assert info(run)["corpora"]["main"]["withheld"] == 4


def test_an_update_that_would_drop_most_documents_is_refused_unless_it_is_allowed(run, ring, corpus, tmp_path):
    rows = [{"id": "tarn", "text": "Read me."}, *({"id": f"other{n}", "text": f"Other {n}."} for n in range(20))]
    before, few = files(run), tmp_path / "few.jsonl"
    few.write_text("".join(corpus.read_text().splitlines(keepends=True)[:7]))
    for wrong, count in ((tiny.write_jsonl(tmp_path / "other.jsonl", rows), 15), (few, 9)):
        status, _, err = ring("update", run, "--corpus", wrong, "--erase")
        assert (status, f"drop {count} of the 16" in err, "--allow-drop" in err) == (2, True, True)
    assert files(run) == before
    assert len(ring_jax.update(run, few, allow_drop=True).gone) == 9


def test_unrelated_text_under_the_same_ids_is_refused(run, corpus, tmp_path):
    ids = [*(json.loads(row)["id"] for row in corpus.read_text().splitlines()), "one more"]
    wrong = tiny.write_jsonl(tmp_path / "wrong.jsonl", [{"id": one, "text": f"Sell {one}."} for one in ids])
    with pytest.raises(ring_jax.RingError, match="none is in common"):
        ring_jax.update(run, wrong)


def test_a_row_with_no_id_is_not_taken_for_the_forgotten_one_whose_place_it_has():
    sieve = Sieve([record_of("docs.jsonl:3", [Unit("", "Secret.")]), record_of("pay.md", [Unit("", "Wages.")])])
    asked = ("docs.jsonl:3", "Other."), ("docs.jsonl:9", "Secret."), ("pay.md", "Edited wages.")
    assert [sieve.passes(name, [Unit("", text)]) for name, text in asked] == [[True], [False], [False]]


@pytest.mark.slow
def test_experts_that_are_trained_afresh_keep_their_place_and_so_their_adapter_reads(run, corpus, tmp_path):
    ring_jax.add(run, tiny.write_jsonl(tmp_path / "news.jsonl", [{"text": "Ash wells hum."}]), "news")
    ring_jax.update(run, edited(corpus, tmp_path / "new.jsonl", {f"n{n}": f"Sell {n}." for n in range(17)}))
    assert ring_jax.load(run).expert_names == ("main", "main", "news")


def test_damaged_data_is_named_and_can_be_done_without(run, ring, updated):
    (run / "data/report.json").write_text('{"format_ver')
    for words in (["update", run, "--corpus", updated[1]], ["forget", run, "--document=tarn"], ["eval", run]):
        status, _, err = ring(*words)
        assert (status, "report.json is missing, incomplete or damaged" in err) == (2, True)
    assert ring("ask", run, "Who wears yellow hats?")[0] == 0


def test_a_run_of_the_papers_recipe_shows_nothing_unverified_once_it_has_forgotten(trained, tmp_path):
    run, question = shutil.copytree(trained.folder.root, tmp_path / "run"), "What do Brindle moths eat?"
    assert trained.ask(question).source == trained.ask(question, single_pass=True).source == "brindle"
    ring_jax.forget(run, documents=["brindle"], erase=False)
    assert not traces(run, b"copper")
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
