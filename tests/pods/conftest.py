import pytest

from tests import processes

# Every rollout of a random model fails alike, so without demonstrations RL would change nothing.
EXPERIMENT = ("--gin.Experts.count=2", "--gin.RL.demonstrations=True", "--gin.RL.learning_rate=1e-3")


@pytest.fixture(scope="session")
def words(base_folder, inputs):
    return lambda out, *more: processes.train_words(base_folder, inputs, out, *EXPERIMENT, *more)


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory, words):
    """A run in one process, on one device."""
    out = tmp_path_factory.mktemp("undisturbed")
    with processes.started(words(out)) as process:
        status, _, err = processes.ended(process)
    assert status == 0, err
    return out
