"""Process-wide settings, which must be in place before JAX starts."""

import gc
import importlib.metadata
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
# XLA's older code generator takes a third of the time. `make test-newest` uses the default one.
if importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1")
gc.set_threshold(100_000, 20, 20)  # Importing and tracing make millions of objects, and few cycles.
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
from ring_jax.model.base import Base
from ring_jax.training.preparing import prepare
from tests import tiny

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest" if os.environ["JAX_PLATFORMS"] != "cpu" else None)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell turns it off for a job in the background.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# A group's files share trained runs and traced programs, so one worker takes them all. Any other file is a group of
# its own. The longest come first, so that neither worker is left alone with one at the end.
_GROUPS = (
    ("pods/",),
    ("commands/test_trained_run.py", "commands/test_compare.py", "commands/test_continual.py"),
    ("training/test_step.py",),
    ("commands/test_addressed.py", "commands/test_update.py", "commands/test_share.py"),
    ("commands/test_reading.py",),
    ("test_notebook.py",),
    ("server/",),
    ("parallel/",),
    ("test_datasets.py",),
    ("test_install.py",),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    def group(item):
        file = item.nodeid.removeprefix("tests/").partition("::")[0]
        return next(((n, one[0]) for n, one in enumerate(_GROUPS) if file.startswith(one)), (len(_GROUPS), file))

    items.sort(key=lambda item: group(item)[0])
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)[1]))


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
