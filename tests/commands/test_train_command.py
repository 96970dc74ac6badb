"""Resuming, branching and refusing."""

import json
import os
import re
import shutil
import signal

import filelock
import httpx
import jax
import numpy as np
import pytest
import torch
import transformers

import ring_jax
from ring_jax.data.batch import Layout
from ring_jax.run.checkpoints import learned
from ring_jax.training import loop
from ring_jax.training.monitor import Monitor
from tests import tiny
from tests.processes import files_of_at_most

SMOKE = ["--gin_file", "runs/smoke.gin", "--gin.Settings.scorecard_questions=0"] + [
    f"--gin.{stage}.length=128" for stage in ("CPT", "SFT", "RL")
]


def snapshot(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def weights(run, stage=None):
    [memory] = ring_jax.load(run, stage=stage).memories
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(learned(memory.model))]


@pytest.fixture
def train(ring, base_folder, inputs):
    def run(out, *more, **replaced):
        paths = inputs | {"base": base_folder} | replaced
        return ring("train", "--out", out, *(f"--{name}={path}" for name, path in paths.items() if path), *SMOKE, *more)

    return run


@pytest.fixture
def whole(train, tmp_path_factory):
    out = tmp_path_factory.getbasetemp() / "whole"
    assert train(out, "--gin.SFT.validations=4")[0] == 0
    return out


def test_a_run_stopped_in_every_stage_resumes_to_the_same_bits(train, whole, tmp_path, monkeypatch, ring):
    step_done = Monitor.step_done

    def terminate_after_one_step(self, step, metrics):
        step_done(self, step, metrics)
        if step == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Monitor, "step_done", terminate_after_one_step)
    saved = []
    for _ in range(2):
        with pytest.raises(SystemExit) as stopped:
            train(tmp_path, "--gin.SFT.validations=4")
        described = json.loads(ring("info", tmp_path, "--json")[1])
        saved.append((stopped.value.code, described["finished"], described["steps_saved"]))
    assert saved == [(0, False, 3), (0, False, 6)]

    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:  # RL saves at step 2, and then loses its last steps.
        patch.setattr(Monitor, "step_done", lambda self, step, _: die() if self._name == "RL" and step == 3 else None)
        assert train(tmp_path, "--gin.SFT.validations=4")[0] == 130
    assert "Resuming RL from step 2" in train(tmp_path, "--gin.SFT.validations=4")[2]
    assert weights(tmp_path) == weights(whole)


def test_a_branch_equals_its_parent_and_leaves_it_alone(train, whole, tmp_path):
    before = snapshot(whole)
    branch = ("--from", f"{whole}:cpt", "--gin.SFT.validations=4")
    assert train(tmp_path, *branch, "--stages", "sft", corpus=None, questions=None, base=None)[0] == 0
    assert weights(tmp_path) == weights(whole, "sft") != weights(whole, "cpt")
    assert snapshot(whole) == before


def test_prepared_data_and_stages_one_at_a_time(train, whole, tmp_path, ring, inputs, base_folder):
    data, run = tmp_path / "data", tmp_path / "run"
    ring("prepare", "--out", data, "--base", base_folder, *(f"--{x}={inputs[x]}" for x in ("corpus", "questions")))
    assert json.loads((data / "units.jsonl").read_text().splitlines()[0]).keys() == {"title", "content", "source"}
    for stages in ("cpt", "SFT, rl"):
        assert (
            train(run, "--data", data, "--stages", stages, "--gin.SFT.validations=4", corpus=None, questions=None)[0]
            == 0
        )
    assert weights(run) == weights(whole)


def test_a_branch_starts_from_its_parents_settings_and_says_what_it_ignores(whole, tmp_path, ring, inputs):
    branch = ("train", "--out", tmp_path, "--from", f"{whole}:cpt", "--stages=sft", "--gin.SFT.steps=0")
    assert "Give it to the branch too" in ring(*branch)[2]
    _, _, err = ring(*branch, "--general", inputs["general"], "--gin.CPT.sealed=False", "--gin.SFT.epochs=9")
    assert "SFT.epochs has no effect" in err
    assert "cpt.sealed: the run has True" in err
    settings = ring_jax.load(tmp_path).settings
    assert (settings.cpt.sealed, settings.sft.length, settings.sft.steps) == (True, 128, 0)


def test_the_base_model_answers_only_the_general_requests_that_sft_will_reach(train, whole, tmp_path):
    general = tiny.write_jsonl(tmp_path / "general.jsonl", [{"prompt": f"Count to {n}."} for n in range(2000)])
    _, _, err = train(tmp_path / "run", "--from", f"{whole}:cpt", "--stages=sft", general=general)
    answered = int(re.search(r"is answering (\d+) general", err)[1])
    assert 1 <= answered <= 4 * 4 * 128 // 8  # Steps x rows x tokens, and no example is under 8 tokens.


def test_no_steps_gives_the_base_model(train, tmp_path, base_folder):
    assert train(tmp_path, "--gin.STEPS=0")[0] == 0
    expected = transformers.AutoModelForCausalLM.from_pretrained(base_folder)(torch.tensor([[5, 6, 7]])).logits[0]
    np.testing.assert_allclose(ring_jax.load(tmp_path).logits([5, 6, 7]), expected.detach(), atol=1e-4)


def test_early_stopping_keeps_the_best_parameters(train, whole, tmp_path, monkeypatch):
    losses, seen = iter([3.0, 2.0, 2.5]), []

    def scripted(model, *_):
        seen.append([np.asarray(x).tobytes() for x in jax.tree.leaves(learned(model))])
        return next(losses)

    monkeypatch.setattr(loop, "mean_loss", scripted)
    _, _, err = train(
        tmp_path, "--from", f"{whole}:cpt", "--stages=sft", "--gin.SFT.validations=4", "--gin.SFT.patience=1"
    )
    assert "stopped early, at step 3" in err
    assert weights(tmp_path) == seen[1] != seen[2]


def test_training_stops_if_cpt_memorised_nothing(train, tmp_path):
    status, _, err = train(tmp_path, "--gin.CPT.required_gain=0.5")
    assert (status, "CPT memorised nothing" in err) == (2, True)
    assert not (tmp_path / "checkpoints" / "sft").exists()


def test_another_run_in_out_is_refused_with_the_difference(train, whole, tmp_path):
    before = snapshot(whole)
    other = tiny.write_jsonl(tmp_path / "other.jsonl", [{"text": "Something else."}])
    status, _, err = train(whole, "--gin.CPT.epochs=3", corpus=other)
    assert status == 2
    assert "cpt.epochs: the run has" in err
    assert "--corpus is not the run's" in err
    assert train(whole, base=tiny.write_base(tmp_path / "base", layers=2))[0] == 2
    assert snapshot(whole) == before


def test_an_out_inside_the_corpus_is_refused(train, tmp_path):
    (tmp_path / "notes.txt").write_text("Mine.")
    status, _, err = train(tmp_path / "runs" / "x", corpus=tmp_path, questions=None)
    assert (status, "--out is inside --corpus" in err, (tmp_path / "runs").exists()) == (2, True, False)


def test_files_that_cannot_be_read_are_listed(ring, tmp_path):
    (tmp_path / "corpus").mkdir()
    for name in ("a.txt", "b.odt", "c.png", ".hidden"):
        (tmp_path / "corpus" / name).write_text("Some text.")
    _, out, _ = ring("prepare", "--corpus", tmp_path / "corpus", "--out", tmp_path / "data")
    assert "Documents: 1." in out
    assert "Files skipped, in no known format (2): b.odt, c.png." in out


def test_a_second_writer_is_refused(train, whole):
    with filelock.FileLock(whole / "writer.lock"):
        assert "Another process" in train(whole, "--gin.SFT.validations=4")[2]


def test_a_folder_of_the_users_is_left_alone(train, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert train(tmp_path)[0] == 2
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("corpus", "flags", "message"),
    [
        (None, (), "corpus.jsonl"),
        ("", (), "corpus.jsonl"),
        ('{"text": "Fine."}\n{"text": broken}\n', (), "line 2"),
        ('{"text": "Fine."}', ("--gin.CPT.epoch=3",), "no setting 'epoch'"),
        ('{"text": "Fine."}', ("--gin.MESH={'fsdp': 3}",), "MESH does not fit"),
        ('{"text": "Fine."}', ("--stages", "sft"), "needs cpt first"),
        ('{"text": "Fine."}', ("--from", "nowhere:cpt"), "nowhere"),
        ('{"text": "Fine."}', ("--epochs", "3"), "--epochs"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(train, tmp_path, corpus, flags, message):
    if corpus is not None:
        (tmp_path / "corpus.jsonl").write_text(corpus)
    status, out, err = train(tmp_path / "run", *flags, corpus=tmp_path / "corpus.jsonl", questions=None)
    assert (status, out, err.count("Error:")) == (2, "", 1)
    assert message in err
    assert not (tmp_path / "run").exists()


def test_a_flag_maps_fields(ring, tmp_path):
    corpus = tiny.write_jsonl(tmp_path / "own.jsonl", [{"Page Name": "Tarn", "html": "It's deep."}])
    ring("prepare", "--corpus", corpus, "--out", tmp_path / "data", "--field=text=html", "--field", "title=Page Name")
    unit = json.loads((tmp_path / "data" / "units.jsonl").read_text())
    assert unit == {"title": "Tarn", "content": "It's deep.", "source": "own.jsonl:1"}


def damage(checkpoint, how):
    if how == "record":
        (checkpoint / "progress" / "metadata").write_text("{")
    elif how == "sums":  # What a flipped bit in the arrays looks like to the reader.
        record = json.loads((checkpoint / "progress" / "metadata").read_text())
        record["sums"]["learned"] ^= 1
        (checkpoint / "progress" / "metadata").write_text(json.dumps(record))
    else:
        largest = max((checkpoint / how).rglob("*"), key=lambda file: file.stat().st_size)
        largest.write_bytes(largest.read_bytes()[:100])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Orbax abandons its other reads.
def test_a_damaged_last_checkpoint_is_refused_until_it_is_trained_again(train, whole, tmp_path, ring):
    for how in ("record", "sums", "learned"):
        run = shutil.copytree(whole, tmp_path / how)
        damage(run / "checkpoints" / "rl" / "4", how)
        with pytest.raises(ring_jax.RingError, match="is damaged"):
            weights(run)
        assert weights(run, "sft") == weights(whole, "sft")
    assert "is damaged" in ring("eval", run, "--stage=rl")[2]
    status, _, err = train(run, "--gin.SFT.validations=4")
    assert (status, "Going on from the one before" in err) == (0, True), err
    assert weights(run) == weights(whole)


def test_ctrl_c_saves_and_a_damaged_newest_checkpoint_costs_only_its_steps(train, whole, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "step_done", lambda _, step, __: step == 1 and signal.raise_signal(signal.SIGINT))
        status, _, err = train(tmp_path, "--gin.SFT.validations=4")
    assert (status, "Stopped in CPT, and saved" in err) == (130, True)
    damage(tmp_path / "checkpoints" / "cpt" / "3", "optimizer")
    status, _, err = train(tmp_path, "--gin.SFT.validations=4")
    assert (status, "cpt/3 is damaged" in err, "Resuming CPT from step 2" in err) == (0, True, True), err
    assert weights(tmp_path) == weights(whole)
    assert [step.name for step in tmp_path.glob("checkpoints/*/*")] == ["4"] * 3


def test_a_full_disk_is_named_and_loses_nothing(train, whole, tmp_path):
    for room in (1000, 2**17):  # Too little for the prepared data, and then for a checkpoint.
        with files_of_at_most(room):
            status, _, err = train(tmp_path, "--gin.SFT.validations=4")
        assert (status, "The disk is full" in err) == (2, True), err
    assert train(tmp_path, "--gin.SFT.validations=4")[0] == 0
    assert weights(tmp_path) == weights(whole)


def test_training_that_is_never_finite_stops_and_keeps_its_weights(train, tmp_path, monkeypatch):
    assemble = Layout.assemble
    monkeypatch.setattr(loop, "_MOST_SKIPS_IN_A_ROW", 3)
    monkeypatch.setattr(Layout, "assemble", lambda *x: (one := assemble(*x)).replace(weights=one.weights * np.nan))
    status, _, err = train(tmp_path)
    assert (status, "3 updates in a row that were not finite" in err) == (2, True), err
    assert set(weights(tmp_path, "base")) <= set(weights(tmp_path))  # A run has an index too.


def test_a_download_that_breaks_off_writes_nothing(train, tmp_path, monkeypatch, base_folder):
    def download(name, allow_patterns, **_):
        if any("safetensors" in pattern for pattern in allow_patterns):
            raise httpx.RemoteProtocolError("peer closed connection")
        return base_folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    status, _, err = train(tmp_path / "run", base="some/model")
    assert (status, "peer closed connection" in err, (tmp_path / "run").exists()) == (2, True, False)


def test_a_run_from_a_later_version_is_left_alone(train, whole, tmp_path, ring, inputs):
    run = shutil.copytree(whole, tmp_path / "run")
    (run / "run.json").write_text(json.dumps({"format_version": 99}))
    before = snapshot(run)
    add = "add", run, "--corpus", inputs["corpus"], "--name=new"
    for status, _, err in (train(run), ring("ask", run, "Why?"), ring("forget", run, "main"), ring(*add)):
        assert (status, "Upgrade ring-jax" in err) == (2, True)
    assert snapshot(run) == before


def test_a_run_or_a_base_from_elsewhere_runs_no_code(whole, tmp_path, ring, base_folder):
    run, base = shutil.copytree(whole, tmp_path / "run"), shutil.copytree(base_folder, tmp_path / "base")
    proof = tmp_path / "ran"
    (run / "config.gin").write_text("import no_such_module")
    assert ring_jax.load(run).stage == "rl"
    (base / "chat_template.jinja").write_text(f"{{{{ lipsum.__globals__.os.mkdir('{proof}') }}}}")
    assert "cannot be rendered" in ring("ask", run, "Why?", "--base", base)[2]

    class Pickled:
        def __reduce__(self):
            return os.mkdir, (str(proof),)

    np.savez(run / "corpora" / "main" / "catalog.npz", unit_fingerprints=np.array([Pickled()]))
    assert "damaged" in ring("ask", run, "Why?")[2]
    assert not proof.exists()
