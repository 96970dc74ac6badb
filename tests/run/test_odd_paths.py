"""A folder's name is never read as a pattern."""

import shutil

import numpy as np
import pytest
from etils import epath

import ring_jax
from ring_jax.commands.forget import forget
from ring_jax.commands.info import info
from ring_jax.corpus.readers import files
from ring_jax.corpus.records import Unit
from ring_jax.corpus.store.shards import write_records
from ring_jax.endpoint.cache import cached
from ring_jax.errors import RingError
from ring_jax.run import checkpoints
from ring_jax.run.folder import RunFolder
from ring_jax.training.preparing import prepare
from tests.run.store_run import ADDED, STORED, TOKENS

ODD = "Project [2026] ** ? {a,b} #%20"
# Read as patterns, they all match `run1`.
LIKE_RUN1 = ["run[1]", "run?", "run*"]


def listing(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


@pytest.mark.parametrize("name", LIKE_RUN1)
def test_forgetting_deletes_the_corpus_and_nothing_of_another_run(name, tmp_path):
    shutil.unpack_archive(STORED / "format2.zip", tmp_path)
    other = shutil.copytree(tmp_path / "run", tmp_path / "run1")
    run, before = (tmp_path / "run").rename(tmp_path / name), listing(other)
    forget(run, "more")
    assert listing(other) == before
    assert not (run / "added" / "1").exists()


def test_a_moved_run_opens_and_its_new_checkpoints_can_be_read(tmp_path):
    shutil.unpack_archive(STORED / "format2.zip", odd := tmp_path / ODD)
    assert info(odd / "run")["finished"]
    ring = ring_jax.load(odd / "run", base=odd / "base")
    np.testing.assert_allclose(ring.logits(TOKENS), np.load(odd / "logits.npz")["rl"], atol=1e-4)

    for folder in (RunFolder.at(odd / "new"), RunFolder.at(tmp_path / "Project [2026]" / "new")):
        writer = checkpoints.CheckpointWriter(folder.checkpoints("cpt"))
        writer.save(ring.library.model, {"step": 1, "finished": True})
        writer.close()
        checkpoints.restore_learned(folder.last_checkpoint("cpt"), ring.library.model)


@pytest.mark.parametrize("name", LIKE_RUN1)
def test_preparing_clears_its_own_leftovers_and_no_others(name, inputs, tmp_path):
    prepare(inputs["corpus"], tmp_path / "run1")
    write_records(tmp_path / "run1" / "general", [Unit(**ADDED)])
    before = listing(tmp_path / "run1")
    prepare(inputs["corpus"], tmp_path / name)
    (stale := tmp_path / name / "shards" / "units" / "00009.array_record").touch()
    prepare(inputs["corpus"], tmp_path / name)
    write_records(tmp_path / name / "general", [Unit(**ADDED)])
    assert listing(tmp_path / "run1") == before
    assert not stale.exists()


def test_replies_are_found_again(tmp_path):
    assert cached(lambda prompts: ["first"], tmp_path / ODD, "model")(["Why?"]) == ["first"]
    assert cached(lambda prompts: ["second"], tmp_path / ODD, "model")(["Why?"]) == ["first"]


@pytest.mark.parametrize("name", [*LIKE_RUN1, ODD])
def test_a_pattern_starts_below_the_folders_that_exist(name, tmp_path, monkeypatch):
    for folder, file in ((name, "own.md"), ("run1", "other.md")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / file).touch()
    assert [file.name for file in files.list_files(tmp_path / name / "*.md", [".md"])] == ["own.md"]
    with pytest.raises(RingError, match="does not exist"):
        files.list_files(tmp_path / name / "other.md", [".md"])
    monkeypatch.chdir(tmp_path / name)
    assert [file.name for file in files.list_files("**/*.md", [".md"])] == ["own.md"]


@pytest.mark.parametrize("character", "[*?#")
def test_a_folder_in_a_bucket_is_refused_before_the_bucket_is_reached(character, inputs, monkeypatch):
    monkeypatch.setattr(epath.backend.fsspec_backend, "fs", lambda path: pytest.fail(f"Reached {path}"))
    out = f"gs://bucket/run{character}1"
    for act in (info, lambda out: prepare(inputs["corpus"], out)):
        with pytest.raises(RingError, match="Use a name without"):
            act(out)
