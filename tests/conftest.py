"""Process-wide settings, which must be in place before JAX starts."""

import os
import signal

# Keep libtpu, TensorFlow and gcloud away from the cloud metadata server.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
if os.environ["JAX_PLATFORMS"] == "cpu":  # Or an idle GPU would be warned of.
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
    CLOUDSDK_CORE_CHECK_GCE_METADATA="false",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
)
# The models are tiny, so optimising their machine code takes longer than running it.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# Downloaded models stay where they are, though each test has a cache of its own.
os.environ.setdefault("HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))

import jaxtyping

from tests import shapes

jaxtyping.install_import_hook(shapes.PACKAGES, "tests.shapes.checked")

import jax
import pytest
from hypothesis import settings

from ring_jax.data.chat import Chat
from ring_jax.data.shape import UnitShape
from ring_jax.data.streams import Streams
from ring_jax.jobs.preparing import prepare
from ring_jax.model.base import Base
from tests import tiny

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest" if os.environ["JAX_PLATFORMS"] != "cpu" else None)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell turns it off for a job in the background.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def base_folder(tmp_path_factory):
    return tiny.write_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def bert_folder(tmp_path_factory):
    return tiny.write_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def base(base_folder):
    return Base.find(base_folder)


@pytest.fixture(scope="session")
def chat(base):
    return Chat(base)


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    return tiny.write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="session")
def streams(tmp_path_factory, inputs, base, chat):
    data = prepare(inputs["corpus"], tmp_path_factory.mktemp("data"), questions=inputs["questions"], base=base)
    return Streams(data, chat, UnitShape.measure(chat, data.units), experts=1, seed=0)


@pytest.fixture(autouse=True)
def _own_user_cache(tmp_path_factory, monkeypatch):
    """So that no test remembers where another moved a base model."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session", autouse=True)
def _compile_each_program_once(pytestconfig):
    """Workers share the programs, and so do the quick and the slow tests. `pytest --cache-clear` drops them."""
    jax.config.update("jax_compilation_cache_dir", str(pytestconfig.cache.mkdir("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
