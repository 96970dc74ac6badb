"""Real processes, joined on loopback."""

import re
import signal

import numpy as np
import pytest

from tests.processes import ended, events, hosts, saved_steps, started, wait_for, weights

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def on_two(tmp_path_factory, words):
    out = tmp_path_factory.mktemp("two")
    with hosts(words(out), words(out)) as both:
        results = [ended(process) for process in both]
    assert [status for status, _, _ in results] == [0, 0], results
    return out, results


def assert_same_training(run, reference, base):
    for stage in ("cpt", "sft", "rl"):
        ours, theirs = (dict(events(folder / "logs" / stage, "loss")) for folder in (run, reference))
        assert ours == pytest.approx(theirs, abs=1e-4)
    # Adam magnifies the rounding of a gradient that is nearly zero, so a few weights differ by much more than the rest.
    ours, theirs, before_rl = weights(run, base), weights(reference, base), weights(reference, base, "sft")
    assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs - before_rl)


def test_two_hosts_train_all_stages_as_one_does_and_one_of_them_speaks(on_two, undisturbed, base):
    run, [(_, first_out, first_err), (_, second_out, second_err)] = on_two
    assert "2 x cpu (expert 2)" in first_err
    assert "has finished RL" in first_out
    assert not re.search("finished|Documents", second_out + second_err)
    assert [step for step, _ in events(run / "logs" / "sft", "loss")] == [1, 2, 3, 4]
    assert_same_training(run, undisturbed, base)


def test_killing_a_host_or_stopping_one_loses_nothing_that_was_saved(on_two, words, tmp_path, base):
    command = words(tmp_path, "--gin.Hardware.host_timeout=30", "--stopped-status=75")
    with hosts(command, command) as (first, second):
        wait_for(lambda: saved_steps(tmp_path, "sft"), first, second)
        second.kill()
        assert ended(first)[0] != 0
    kept = {stage: saved_steps(tmp_path, stage) for stage in ("sft", "rl")}
    with hosts(command, command) as (first, second):
        wait_for(lambda: (tmp_path / "logs" / "rl").exists(), first, second)
        second.send_signal(signal.SIGTERM)
        (status, _, err), (other_status, _, _) = ended(first), ended(second)
    assert (status, other_status) == (75, 75), err
    assert ("Resuming SFT from step 2" if kept["sft"] == 2 else "Already finished: CPT, SFT") in err
    with hosts(command, command) as both:
        assert [ended(process)[0] for process in both] == [0, 0]
    np.testing.assert_array_equal(weights(tmp_path, base), weights(on_two[0], base))


def test_a_run_resumes_on_another_number_of_devices(undisturbed, words, tmp_path, base):
    with started(words(tmp_path), JAX_NUM_CPU_DEVICES="2") as process:
        wait_for(lambda: (tmp_path / "logs" / "sft").exists(), process)
        process.terminate()
        assert "Stopped in SFT" in ended(process)[2]
    with started(words(tmp_path)) as process:
        status, _, err = ended(process)
    assert (status, "Resuming SFT" in err, "1 x cpu" in err) == (0, True, True)
    assert_same_training(tmp_path, undisturbed, base)


def test_a_missing_host_is_explained(words, tmp_path):
    with hosts(words(tmp_path / "run", "--gin.Hardware.host_timeout=1")) as [alone]:
        status, _, err = ended(alone)
    assert (status, "Not every host joined within 1 seconds" in err, "Traceback" in err) == (2, True, False)
    assert not (tmp_path / "run").exists()


def test_a_folder_that_one_host_cannot_see_stops_them_all(words, tmp_path):
    with hosts(words(tmp_path / "a"), words(tmp_path / "b")) as both:
        for status, _, err in map(ended, both):
            assert (status, "On host 1" in err, "not shared by the hosts" in err) == (2, True, True), err
