import pathlib
import signal

import numpy as np
import pytest

from tests.processes import ended, started, weights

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
