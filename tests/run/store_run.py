"""Stores a tiny run in today's format, for `test_stored_runs.py`. Run it once for each new format.

python -m tests.run.store_run
"""

import pathlib
import shutil
import tempfile

import numpy as np

import ring_jax
from ring_jax.run.manifest import FORMAT_VERSION, STAGES
from tests import tiny

STORED = pathlib.Path(__file__).parent / "stored"
ADDED = {"title": "Ash", "content": "Ash wells hum."}
TOKENS = [5, 60, 70, 300, 400]


def main():
    archive = STORED / f"format{FORMAT_VERSION}"
    assert not archive.with_suffix(".zip").exists(), "A stored run is never rewritten."
    with tempfile.TemporaryDirectory() as scratch:
        root, inputs = pathlib.Path(scratch, "kept"), tiny.write_inputs(pathlib.Path(scratch, "inputs"))
        root.mkdir()
        run, base = root / "run", tiny.write_base(root / "base", layers=2, embed=16)
        params = [f"{stage}.{binding}" for stage in ("CPT", "SFT", "RL") for binding in ("length = 128", "steps = 8")]
        ring_jax.train(base=base, out=run, **inputs, gin_files=["runs/smoke.gin"], gin_params=params)
        more = tiny.write_jsonl(pathlib.Path(scratch, "more.jsonl"), [{"id": "ash", **ADDED}])
        ring_jax.add(run, more, "more", general=inputs["general"])
        np.savez(root / "logits.npz", **{stage: ring_jax.load(run, stage=stage).logits(TOKENS) for stage in STAGES})

        # What names this machine is left out.
        for file in (*run.rglob("run.json"), *run.rglob("report.json"), *run.rglob("commit_success.txt")):
            file.write_text(file.read_text().replace(f"{root}/", ""))
        for logs in [*run.rglob("logs")]:
            shutil.rmtree(logs)
        shutil.make_archive(str(archive), "zip", root)


if __name__ == "__main__":
    main()
