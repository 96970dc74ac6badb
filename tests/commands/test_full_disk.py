"""A limit on the size of files stands in for a full disk, since mounting a small one needs root."""

import errno
import os
import shutil

import pytest

from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import Manifest
from tests import processes, tiny
from tests.run.store_run import STORED

FULL = "Error: The disk is full ({}). What had been saved is whole. Make room, and repeat the command."


@pytest.fixture
def run(tmp_path):
    shutil.unpack_archive(STORED / "format3.zip", tmp_path)
    return tmp_path / "default"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def leave_no_room(run, monkeypatch):
    """The manifest can be written only once as many bytes have been freed."""
    most, write = sum(map(len, contents(run).values())) - (run / "run.json").stat().st_size, Manifest.write

    def write_if_it_fits(manifest, path):
        if sum(map(len, contents(run).values())) > most:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(manifest, path)

    monkeypatch.setattr(Manifest, "write", write_if_it_fits)


@pytest.mark.slow
def test_a_checkpoint_that_does_not_fit_gets_one_line(base_folder, inputs, streams, tmp_path):
    out, cache, room = tmp_path / "mount", tmp_path / "compiled", 30_000
    (out / "lost+found").mkdir(parents=True)
    limited = (
        "import resource, sys; from ring_jax.cli.main import main; "
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room})); sys.exit(main())"
    )
    words = processes.train_words(base_folder, inputs, out, f"--data={streams.data.folder}")
    with processes.started(words, program=("-Bc", limited), JAX_COMPILATION_CACHE_DIR=str(cache)) as process:
        status, _, err = processes.ended(process)
    assert (status, err.splitlines()[-1], "CPT step" in err) == (2, FULL.format("File too large"), True), err
    assert (err.count("File too large"), "Traceback" in err) == (1, False), err
    # The training step did not fit in JAX's cache either, and no piece of it is left there.
    assert (bool(contents(cache)), [*cache.glob("jit_update-*")]) == (True, [])


@pytest.mark.parametrize("command", ["forget", "update", "share", "export"])
def test_a_command_that_does_not_fit_changes_nothing_and_can_be_repeated(command, run, ring, tmp_path):
    fewer = [{"id": title.lower(), "title": title, "text": text} for title, text in [*tiny.DOCUMENTS.items()][:3]]
    base = f"--base={tmp_path / 'base'}"
    words = {
        "forget": [run, "--document=tarn", "--no-erase", base],
        "update": [run, "--corpus", tiny.write_jsonl(tmp_path / "fewer.jsonl", fewer), base],
        "share": [run, tmp_path / "out"],
        "export": [tmp_path / "run", tmp_path / "out", base, "--seconds=0"],
    }[command]
    before = contents(tmp_path)
    with processes.files_of_at_most(8000):  # A catalog fits, and a manifest does not.
        status, _, err = ring(command, *words)
    assert (status, err.splitlines()[-1]) == (2, FULL.format("File too large"))
    after = contents(tmp_path)
    assert before.items() <= after.items()
    assert all("r1" in path.parts for path in after.keys() - before.keys())  # The next command deletes those.

    assert ring(command, *words)[0] == 0
    if command in ("forget", "update"):
        assert RunFolder.at(run).manifest.corpora["main"]["counts"]["documents"] == 3


@pytest.mark.parametrize(("name", "kept"), [("main", "added/1"), ("more", "checkpoints")])
def test_forgetting_a_corpus_makes_its_own_room(name, kept, run, ring, monkeypatch):
    before = contents(run / kept)
    leave_no_room(run, monkeypatch)
    assert ring("forget", run, name)[0] == 0
    assert {*RunFolder.at(run).manifest.corpora} == {"main", "more"} - {name}
    assert (contents(run / kept), (run / "data").exists()) == (before, name != "main")


@pytest.mark.parametrize(("name", "data"), [("main", "data"), ("more", "added/1/data")])
def test_making_room_deletes_nothing_that_answers_need(name, data, run, ring, monkeypatch):
    shutil.rmtree(run / data)
    before = contents(run)
    leave_no_room(run, monkeypatch)
    status, _, err = ring("forget", run, name)
    assert (status, err.strip(), contents(run)) == (2, FULL.format("No space left on device"), before)
