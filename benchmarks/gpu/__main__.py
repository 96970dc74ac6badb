"""Measures on a GPU, and prints Markdown tables. Each part has processes of its own, and an empty compilation cache.

python -m benchmarks.gpu steps      # CPT beside PyTorch, with random weights. It needs no download.
python -m benchmarks.gpu kernels    # the kernels beside XLA
python -m benchmarks.gpu job --base BASE --folder nq-all --out runs/all    # trains and scores a run
"""

import argparse
import json
import math
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from benchmarks.gpu import QWEN3_1_7B
from ring_jax.scoring.intervals import Estimate

_ROWS, _LENGTH = 8, 4096
_PAPERS_CPT = ["--gin.Experts.layer_share=1.0", f"--gin.CPT.rows={_ROWS}", f"--gin.CPT.length={_LENGTH}"]


def _run(*words: object, cache: str) -> tuple[str, Callable[[str], float]]:
    """A module's output, and the seconds after which its first note that starts in some way appeared."""
    began, notes = time.perf_counter(), []
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
    with tempfile.TemporaryFile("w+") as out:
        command = [sys.executable, "-m", *map(str, words)]
        with subprocess.Popen(command, stdout=out, stderr=subprocess.PIPE, text=True, env=environment) as process:
            for line in process.stderr or ():
                notes.append((line, time.perf_counter() - began))
                print(f"{notes[-1][1]:6.1f} s  {line}", end="", file=sys.stderr, flush=True)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed.")
        out.seek(0)
        return out.read(), lambda start: next((at for line, at in notes if line.startswith(start)), math.nan)


def _table(header: list[str], rows: list[list[str]]) -> None:
    print("".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows)), flush=True)


def steps(base: str, cache: str) -> None:
    out, noted = _run("ring_jax", "bench", "--base", base, "--json", *_PAPERS_CPT, cache=cache)
    measured = json.loads(out)
    cpt = measured["stages"]["cpt"]

    def row(name: str, rate: float, like: dict[str, Any]) -> list[str]:
        mfu = f"{like['mfu'] * rate / like['tokens_per_second']:.1%}" if like["mfu"] else "unknown"
        return [name, f"{rate:,.0f}", mfu]

    ours = {name.upper(): one for name, one in measured["stages"].items()}
    ours["addressed CPT"] = measured["addressed_cpt"]
    rows = [row(name, one["tokens_per_second"], one) for name, one in ours.items()]
    peers = json.loads(_run("benchmarks.gpu.peer", base, _ROWS, _LENGTH, cache=cache)[0])
    rows[1:1] = [row(f"CPT in PyTorch, {name}", rate, cpt) for name, rate in peers.items()]
    _table(["step", "tokens a second", "MFU"], rows)
    print(f"seconds from the start of `ring bench` to its CPT row, eight steps in: {noted('CPT'):.0f}")
    print(f"seconds to its last row: {noted('Addressed CPT'):.0f}")
    print("sampled tokens a second, in a batch of {batch}: {tokens_per_second:,.0f}".format(**measured["sampling"]))
    print(f"TFLOP/s of one large product: {measured['matmul_flops'] / 1e12:.0f}")


def job(base: str, folder: pathlib.Path, out: str, cache: str) -> None:
    began, corpus = time.perf_counter(), folder / "corpus.jsonl.gz"
    _, noted = _run("ring_jax", "train", "--corpus", corpus, "--base", base, "--out", out, cache=cache)
    trained = time.perf_counter()
    report = _run("ring_jax", "eval", out, "--questions", folder / "test.jsonl.gz", "--json", cache=cache)[0]
    ended = time.perf_counter()
    minutes = {
        "preparing, loading and CPT": noted("Recited word for word"),
        "SFT, RL and the scorecard": trained - began - noted("Recited word for word"),
        "scoring the test questions": ended - trained,
        "in all": ended - began,
    }
    _table(["", "minutes"], [[name, f"{seconds / 60:.1f}"] for name, seconds in minutes.items()])
    print(f"seconds to CPT's first line of progress: {noted('CPT step'):.0f}")
    [described] = json.loads(_run("ring_jax", "info", out, "--json", cache=cache)[0])["corpora"].values()
    print("units recited word for word: {recited:,} of {units:,}".format(**described["recital"]))
    recall = Estimate(**json.loads(report)["groups"]["all"]["evidence_recall"])
    print(f"evidence recall, on {recall.count:,} questions: {recall}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["steps", "kernels", "job"])
    parser.add_argument("--base", help="default: the config of Qwen3-1.7B")
    parser.add_argument("--folder", type=pathlib.Path, help="with corpus.jsonl.gz and test.jsonl.gz")
    parser.add_argument("--out", help="a new folder for the run")
    args = parser.parse_args()
    if args.part == "job" and not (args.base and args.folder and args.out and not os.path.exists(args.out)):
        parser.error("job needs --base, --folder, and an --out that does not exist yet.")
    with tempfile.TemporaryDirectory() as scratch:
        pathlib.Path(scratch, "config.json").write_text(json.dumps(QWEN3_1_7B))
        base, cache = args.base or scratch, os.path.join(scratch, "compiled")
        if args.part == "steps":
            steps(base, cache)
        elif args.part == "kernels":
            print(_run("benchmarks.gpu.kernels", base, cache=cache)[0], end="")
        else:
            job(base, args.folder, args.out, cache)


if __name__ == "__main__":
    main()
