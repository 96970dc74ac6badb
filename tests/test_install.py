"""The package, installed and run away from the checkout."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_with_its_own_gin_files_and_data(tmp_path, base_folder, inputs, source):
    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True, **options).stdout

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":  # By way of the source distribution, which must therefore be complete too.
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        [package] = (tmp_path / "dist").glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", package)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path) in run(sys.executable, "-c", "import ring_jax; print(ring_jax.__file__)", env=environment)
    assert (tmp_path / "site/ring_jax/gin/stages/paper_cpt.gin").exists()
    assert 0 < (tmp_path / "site/ring_jax/bundled/primer/primer.safetensors").stat().st_size <= 15e6

    ring = tmp_path / "site/bin/ring"
    smoke = ["--gin_file", "runs/smoke.gin", "--gin.STEPS=0", "--gin.Settings.scorecard_questions=0"]
    run(ring, "train", "--corpus", inputs["corpus"], "--base", base_folder, "--out", "run", *smoke, env=environment)
    assert json.loads(run(ring, "info", "run", "--json", env=environment))["finished"]
