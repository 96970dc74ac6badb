import pathlib
import shutil
import signal

import numpy as np
import pytest

import ring_jax
from tests import tiny
from tests.processes import ended, started, weights
from tests.run.store_run import STORED

DIE_AT = pathlib.Path(__file__).with_name("die_at.py")
MOMENTS = {
    "with half of the data published": r"os.rename .*\.preparing-.*/units.jsonl",
    "before the manifest is in place": r"os.rename .*run.json.partial",
    "before a checkpoint is committed": r"os.rename .*/cpt/2\.orbax[^/]*$",
    "before the general responses are indexed": r"os.rename .*/general/.index.json",
    "while the older checkpoint is being deleted": r"os.remove .*_METADATA",
    "before a stage's last checkpoint is committed": r"os.rename .*/rl/4\.orbax[^/]*$",
}


@pytest.mark.slow
def test_a_run_killed_at_each_awkward_moment_resumes_to_the_same_bits(undisturbed, words, tmp_path, base):
    for moment, pattern in MOMENTS.items():
        with started(words(tmp_path), program=(DIE_AT, pattern)) as process:
            status, _, err = ended(process)
        assert status == -signal.SIGKILL, f"It was not killed {moment}: {err}"
    with started(words(tmp_path)) as process:
        status, _, err = ended(process)
    assert (status, "Resuming RL from step 2" in err) == (0, True), err
    np.testing.assert_array_equal(weights(tmp_path, base), weights(undisturbed, base))
    assert not list(tmp_path.glob("data/.preparing-*"))


@pytest.mark.slow
def test_a_kill_in_add_forget_or_export_leaves_the_run_whole(undisturbed, tmp_path):
    run, more = (
        shutil.copytree(undisturbed, tmp_path / "run"),
        tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": "Ash."}]),
    )
    before = ring_jax.load(run).logits([5, 6, 7])

    def survives(pattern, *words):
        with started([*map(str, words)], program=(DIE_AT, pattern)) as process:
            status, _, err = ended(process)
        assert status == -signal.SIGKILL, err
        np.testing.assert_array_equal(ring_jax.load(run).logits([5, 6, 7]), before)

    survives(r"os.rename .*\.out\.partial", "export", run, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    survives(r"open .*router_rows.npy", "add", run, "--corpus", more, "--name=more", "--gin.STEPS=0")
    assert ring_jax.add(run, more, "more", gin_params=["STEPS = 0"]).expert_names[-1] == "more"
    survives(r"os.rmdir", "forget", run, "more")
    ring_jax.forget(run, unfinished=True)
    assert not [*(run / "added").iterdir()]


@pytest.mark.slow
def test_a_kill_in_update_leaves_the_old_answers_or_the_new_ones(tmp_path):
    shutil.unpack_archive(STORED / "format3.zip", tmp_path)
    run, base = tmp_path / "default", tmp_path / "base"
    newer = tiny.write_jsonl(tmp_path / "a.jsonl", [{"id": "ash", "title": "Ash", "text": "Ash wells sing."}])
    words = ["update", run, "--name=more", "--corpus", newer, "--base", base, "--gin.Addressing.embedder=None"]
    for pattern, text in (
        (r"os.rename .*run.json.partial", "Ash wells hum."),
        (r"os.rmdir .*corpora/1$", "Ash wells sing."),
    ):
        with started([*map(str, words)], program=(DIE_AT, pattern)) as process:
            status, _, err = ended(process)
        assert status == -signal.SIGKILL, err
        assert [found.content for found in ring_jax.load(run, base=base).search("Ash wells")] == [text]
    assert not ring_jax.update(run, newer, "more")
    assert [path.name for path in (run / "added").iterdir()] == ["r1"]
