import contextlib

import jax
import pytest

import ring_jax
from ring_jax.cli.main import main
from tests import tiny

# A random base model has to learn the response's layout too, so it gets more steps than a real one would need.
LEARNING = [
    "Settings.recipe = 'paper'",
    "Experts.layer_share = 1",
    "CPT.steps = 120",
    "SFT.steps = 400",
    "RL.steps = 4",
    "CPT.length = 128",
    "SFT.length = 128",
    "RL.length = 128",
    "CPT.rows = 2",
    "SFT.rows = 4",
    "SFT.learning_rate = 1e-2",
    "SFT.router_learning_rate = 6e-2",
    "SFT.probes_per_unit = 4",
    "SFT.validations = 0",
    "Search.width = 4",
    "Search.max_answer_tokens = 8",
    "Search.max_general_tokens = 8",
]


@contextlib.contextmanager
def _on_one_device():
    first = jax.devices()[:1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", lambda *_: first)
        yield


@pytest.fixture(scope="module", autouse=True)
def _one_device():
    with _on_one_device():
        yield


@pytest.fixture(scope="session")
def trained(tmp_path_factory, base_folder, inputs):
    """A run that has really learned the tiny corpus."""
    with _on_one_device(), tiny.optimised():
        return ring_jax.train(base=base_folder, out=tmp_path_factory.mktemp("run"), **inputs, gin_params=LEARNING)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return tiny.write_records(tmp_path_factory.mktemp("records") / "corpus.jsonl")


@pytest.fixture(scope="session")
def addressed(tmp_path_factory, base_folder, corpus):
    """A run of the default recipe."""
    with _on_one_device():
        return ring_jax.train(corpus, base_folder, tmp_path_factory.mktemp("addressed"), gin_params=tiny.IN_TWO_EXPERTS)


@pytest.fixture
def ring(capsys):
    """Runs the command in this process, and gives its exit status, standard output and standard error."""

    def run(*words):
        capsys.readouterr()
        return main([str(word) for word in words]), *capsys.readouterr()

    return run
