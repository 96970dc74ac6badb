"""The Colab notebook, on CPU with a tiny model."""

import json
import os
import pathlib
import shutil
import subprocess
import venv
import zipfile

import pytest

from tests import processes

NOTEBOOK = pathlib.Path(__file__).parents[1] / "notebooks" / "ring_colab.ipynb"
STOP_TENSORBOARD = """
import os, signal, tensorboard.manager
[server] = tensorboard.manager.get_all()
os.kill(server.pid, signal.SIGTERM)
"""
COLAB = """
import sys, types, numpy
sys.modules["google.colab"] = types.SimpleNamespace(auth=None, drive=None, files=None)
SOURCE, FOLDER, CORPUS = sys.argv[1], "", ""
"""
AFTERWARDS = """
import ring_jax
assert numpy.__version__ == importlib.metadata.version("numpy"), "half of numpy is stale"
print(*sorted(f"{one.name}-{one.version}" for one in importlib.metadata.distributions() if one.name != "pip"))
"""


def printed(cells):
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    return "".join(output.get("text", "") + "".join(output.get("data", {}).values()) for output in outputs)


@pytest.mark.slow
def test_its_cells_run_twice_and_a_new_runtime_resumes(tmp_path, base_folder):
    import nbclient
    import nbformat

    params = ["Addressing.embedder = None", "Search.threshold = 0", "Search.unverified = True"]
    small = (
        f"FOLDER, BASE = {str(tmp_path / 'My Drive')!r}, {str(base_folder)!r}\n"
        f"GIN_FILES.append('runs/smoke_default.gin')\nGIN_PARAMS = {params}"
    )

    def cells(*more):
        read = nbformat.read(NOTEBOOK, 4).cells
        [form] = [cell for cell in read if "parameters" in cell.metadata.get("tags", ())]
        form.source += "\n".join(["", small, *more])
        return [nbformat.v4.new_code_cell(cell.source) for cell in read if cell.cell_type == "code"]

    def run(cells):
        book = nbformat.v4.new_notebook(cells=[*cells, nbformat.v4.new_code_cell(STOP_TENSORBOARD)])
        variables = processes.environment(TMPDIR=str(tmp_path), IPYTHONDIR=str(tmp_path / "ipython"))
        return nbclient.NotebookClient(book, kernel_name="python3", timeout=600).execute(env=variables).cells

    only_cpt = "import functools, ring_jax\nring_jax.train = functools.partial(ring_jax.train, stages='cpt')"
    lost = [cell for cell in cells(only_cpt) if "history" not in cell.source]
    assert "CPT finished" in printed(run(lost))
    once = len(cells())
    executed = run(cells() + cells())
    first, second = printed(executed[:once]), printed(executed[once:])
    assert "Already finished: CPT." in first
    assert "Already finished: CPT, SFT, RL." in second
    for output in (first, second):
        assert all(text in output for text in ("tensorboard", "from 2 documents", "RING: ", "  From "))


def wheel(folder, name, version, *needs, extras=()):
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    fields = [f"Name: {name}", f"Version: {version}", *(f"Provides-Extra: {extra}" for extra in extras)]
    files = {
        f"{module}.py": f"__version__ = {version!r}",
        f"{info}/METADATA": "\n".join(
            ["Metadata-Version: 2.1", *fields, *(f"Requires-Dist: {need}" for need in needs)]
        ),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
    }
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])
    path = folder / f"{module}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for file, text in files.items():
            archive.writestr(file, text)
    return path


@pytest.fixture(scope="module")
def pip_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pip")
    venv.create(folder, with_pip=True, symlinks=True)
    [site] = folder.glob("lib/*/site-packages")
    shutil.copytree(site / "pip", folder / "alone" / "pip")
    return folder / "alone"


@pytest.fixture
def colab(tmp_path, pip_folder):
    """Runs the cell that installs, with the real pip, where the newest Flax needs a newer numpy than the loaded one."""
    venv.create(tmp_path / "venv", symlinks=True)
    [site], wheels = tmp_path.glob("venv/lib/*/site-packages"), tmp_path / "wheels"
    wheels.mkdir()
    plugins = {"tpu": "libtpu", "cuda": "jax-cuda12-plugin", "cuda13": "jax-cuda13-plugin"}
    for version in ("1", "2"):
        wheel(wheels, "numpy", version)
        wheel(wheels, "flax", version, f"jax>={version}")
        needs = [f"{plugin}=={version}; extra == '{extra}'" for extra, plugin in plugins.items()]
        wheel(wheels, "jax", version, f"numpy>={version}", *needs, extras=plugins)
        for plugin in plugins.values():
            wheel(wheels, plugin, version)
    [cell] = [text for cell in json.loads(NOTEBOOK.read_text())["cells"] if "pip" in (text := "".join(cell["source"]))]

    def run(*preinstalled, gpu=False, flax="flax"):
        for name in preinstalled:
            shutil.unpack_archive(wheels / f"{name}-1-py3-none-any.whl", site, "zip")
        if gpu:
            (tmp_path / "nvidia-smi").touch(0o755)
        extras = ("tpu", "cuda")
        source = wheel(tmp_path, "ring-jax", "1", flax, *(f"jax[{x}]; extra == '{x}'" for x in extras), extras=extras)
        offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheels, "PIP_CONFIG_FILE": os.devnull}
        command = [tmp_path / "venv/bin/python", "-c", COLAB + cell + AFTERWARDS, source]
        variables = offline | {"PATH": tmp_path, "PYTHONPATH": pip_folder}
        return subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True, check=False)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preinstalled", "gpu", "plugin"),
    [
        ([], False, "libtpu"),
        (["jax"], True, "jax-cuda12-plugin"),
        (["jax", "jax_cuda13_plugin"], True, "jax-cuda13-plugin"),
    ],
)
def test_installing_keeps_what_colab_has_imported_and_suits_its_accelerator(colab, preinstalled, gpu, plugin):
    ran = colab("numpy", *preinstalled, gpu=gpu)
    assert set(ran.stdout.split()) == {"flax-1", "jax-1", "numpy-1", "ring-jax-1", f"{plugin}-1"}, ran.stderr


@pytest.mark.slow
def test_an_import_that_must_be_replaced_asks_for_one_restart(colab):
    assert "numpy had to be replaced. Choose Runtime > Restart" in colab("numpy", "jax", flax="flax>=2").stderr
    assert "numpy-2" in colab().stdout
