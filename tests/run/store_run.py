"""Stores a tiny run in today's format, for `test_stored_runs.py`. Run it once for each new format.

python -m tests.run.store_run
"""

import contextlib
import dataclasses
import json
import pathlib
import shutil
import tempfile

import numpy as np

import ring_jax
from ring_jax.run import corpora
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import FORMAT_VERSION, STAGES
from tests import tiny

STORED = pathlib.Path(__file__).parent / "stored"
ADDED = {"title": "Ash", "content": "Ash wells hum."}
DEFAULT = ["Experts.layer_share = 1", "Experts.count = 2", "CPT.steps = 200", "Addressing.piece_tokens = 4"]
DEFAULT += ["Reading.passages = 0", "Reading.steps = 40", "Reading.cases = 8", "Search.coverage = 0"]
FOUND = {"Who eats copper?": "brindle", "What do Quill engines burn?": "quill", "Which wells hum?": "more:ash"}
TOKENS = [5, 60, 70, 300, 400]


def found_by_keys(ring):
    return [[one.source, one.score] for one in ring.search("Which moths burn salt?", top=3, hops=1)]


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

        default = root / "default"
        ring_jax.train(inputs["corpus"], base, default, gin_params=[*DEFAULT, "Addressing.embedder = None"])
        grown = ring_jax.add(default, more, "more")
        read = [grown.ask(question, width=1, hops=1, threshold=0) for question in FOUND]
        assert [one.source for one in read] == [*FOUND.values()], read
        (root / "read.json").write_text(json.dumps([[one.answer, one.confidence] for one in read]))

        with contextlib.chdir(scratch):  # Asking needs no embedder, so that is not kept.
            params = [*DEFAULT, f"Addressing.embedder = '{tiny.write_bert(pathlib.Path('embedder'))}'"]
            keyed = ring_jax.train(
                inputs["corpus"], base, root / "keyed", questions=inputs["questions"], gin_params=params
            )
        (root / "keyed.json").write_text(json.dumps(found_by_keys(keyed)))

        # What names this machine is left out.
        for name in ("run.json", "report.json", "primer.json", "commit_success.txt"):
            for file in root.rglob(name):
                file.write_text(file.read_text().replace(f"{root}/", ""))
        # That has changed files which have sums and sizes.
        for folder in (
            RunFolder.at(file.parent) for file in sorted(root.rglob("run.json"), key=lambda file: -len(file.parts))
        ):
            blank = dataclasses.replace(folder.manifest, sums={}, checkpoints={})
            corpora.summed(folder, folder.naming(blank)).write(folder.manifest_file)
        for logs in [*root.rglob("logs")]:
            shutil.rmtree(logs)
        shutil.make_archive(str(archive), "zip", root)


if __name__ == "__main__":
    main()
