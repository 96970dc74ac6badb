import argparse
import pathlib
import shlex

import numpy as np
import pytest

from ring_jax.cli import arguments
from tests import processes

SCRIPT = pathlib.Path(__file__).parents[2] / "launch" / "xm_sweep.py"
TRAIN = [
    "train",
    "--corpus=gs://b/docs.jsonl",
    "--base=Qwen/Qwen3-8B",
    "--out=gs://b/sweep",
    "--gin.Settings.recipe=paper",
]


def test_points_share_a_cpt_unless_they_differ_in_it(launch):
    sweep = ["--sweep=SFT.epochs=[1, 2]", "--sweep=CPT.sealed = [True, False]"]
    _, out, _ = launch("xm_sweep.py", "--dry-run", *sweep, "--", *TRAIN)
    runs = [arguments.parse(shlex.split(line)[1:]) for line in out.splitlines() if line.startswith("ring")]
    trunks = {f"{run.out}:cpt": run for run in runs if run.stages == "cpt"}
    assert (len({run.out for run in runs}), len(trunks)) == (6, 2)
    for point in (run for run in runs if run.stages != "cpt"):
        assert runs.index(trunks[point.start_from]) < runs.index(point)
        assert trunks[point.start_from].gin_params == point.gin_params[:-1]
        assert point.corpus is None


@pytest.mark.parametrize(("tpu", "launcher"), [("v5e-16", "launch/gcloud.py"), ("tpu7x-8", "launch/gke.py")])
def test_a_tpu_out_of_reach_names_the_launcher_that_reaches_it(launch, tpu, launcher):
    status, _, err = launch("xm_sweep.py", "--tpu", tpu, "--", *TRAIN)
    assert (status, launcher in err) == (2, True)


@pytest.mark.slow
def test_xmanager_maps_the_offered_tpu_to_vertex(launch):
    from xmanager import xm
    from xmanager.cloud.vertex import get_machine_spec

    from xm_sweep import target

    _, executor = target(argparse.Namespace(tpu="v3-8", image="example.invalid/ring"))
    spec = get_machine_spec(xm.Job(xm.Executable("ring"), executor))
    assert (spec["accelerator_type"].name, spec["accelerator_count"]) == ("TPU_V3", 8)


@pytest.mark.slow
def test_the_local_executor_runs_a_sweep_and_stops_at_a_failure(tmp_path, base_folder, base, inputs):
    out = tmp_path / "it's a sweep"

    def sweep(*more):
        words = processes.train_words(base_folder, inputs, out, "--stages=cpt,sft", "--gin.MESH={'data': 1}", *more)
        with processes.started(
            ["--sweep=SFT.learning_rate = [0, 0.01]", "--", *words], [SCRIPT], HOME=str(tmp_path)
        ) as one:
            return processes.ended(one)

    status, _, err = sweep()
    assert (status, err.count("CPT finished"), err.count("SFT finished")) == (0, 1, 2), err
    cpt = processes.weights(out / "cpt", base, "cpt")
    still, moved = (processes.weights(out / f"SFT.learning_rate-{rate}", base, "sft") for rate in (0, 0.01))
    assert (np.array_equal(still, cpt), np.array_equal(moved, cpt)) == (True, False)
    status, _, err = sweep("--gin.CPT.epochs=1")
    assert (status, err.count("holds a different run"), "sweep has stopped" in err) == (1, 1, True), err
