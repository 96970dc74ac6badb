"""The Colab notebook, on CPU with a tiny model."""

import pathlib

import pytest

from tests import processes

NOTEBOOK = pathlib.Path(__file__).parents[1] / "notebooks" / "ring_colab.ipynb"
STOP_TENSORBOARD = """
import os, signal, tensorboard.manager
[server] = tensorboard.manager.get_all()
os.kill(server.pid, signal.SIGTERM)
"""


def printed(cells):
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    return "".join(output.get("text", "") + "".join(output.get("data", {}).values()) for output in outputs)


@pytest.mark.slow
def test_its_cells_run_twice_and_a_new_runtime_resumes(tmp_path, base_folder):
    import nbclient
    import nbformat

    sizes = [f"{stage}.length = 384" for stage in ("CPT", "SFT", "RL")]
    small = (
        f"FOLDER, BASE = {str(tmp_path / 'My Drive')!r}, {str(base_folder)!r}\n"
        f"GIN_FILES.append('runs/smoke.gin')\nGIN_PARAMS = {[*sizes, 'Search.max_general_tokens = 4']}"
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
    lost = [cell for cell in cells(only_cpt) if "QUESTION" not in cell.source]
    assert "CPT finished" in printed(run(lost))
    once = len(cells())
    executed = run(cells() + cells())
    first, second = printed(executed[:once]), printed(executed[once:])
    assert ("Already finished: CPT." in first, "RL finished" in first) == (True, True)
    assert "Already finished: CPT, SFT, RL." in second
    for output in (first, second):
        assert all(text in output for text in ("tensorboard", "Verified:", "Above each token"))
