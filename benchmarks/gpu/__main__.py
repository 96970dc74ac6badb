"""Measures on a GPU, and prints Markdown tables. Each part has processes of its own, and an empty compilation cache.

python -m benchmarks.gpu steps      # CPT beside PyTorch, with random weights. It needs no download.
python -m benchmarks.gpu kernels    # the kernels beside XLA
python -m benchmarks.gpu job --base BASE --folder nq-all --out runs/all    # trains and scores a run

Each ends by naming its hardware, since with a small --base it can be rehearsed on a CPU.
"""

import argparse
import dataclasses
import json
import math
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.gpu import QWEN3_1_7B
from ring_jax.evaluation.intervals import Estimate

_PEERS = {"eager": "CPT in PyTorch, eager", "compiled": "CPT in PyTorch, with torch.compile"}
_CORPUS, _QUESTIONS = "corpus.jsonl.gz", "test.jsonl.gz"


@dataclasses.dataclass(frozen=True)
class Ended:
    out: str
    notes: list[tuple[float, str]]
    """Each line of standard error, after the seconds at which it appeared."""

    def noted(self, start: str) -> float:
        return next((at for at, line in self.notes if line.startswith(start)), math.nan)


def _run(*words: object) -> Ended:
    """Raises `CalledProcessError` if the module fails."""
    began, notes, command = time.perf_counter(), [], [sys.executable, "-m", *map(str, words)]
    with tempfile.TemporaryFile("w+") as out:
        with subprocess.Popen(command, stdout=out, stderr=subprocess.PIPE, text=True) as process:
            for line in process.stderr or ():
                notes.append((time.perf_counter() - began, line))
                print(f"{notes[-1][0]:6.1f} s  {line}", end="", file=sys.stderr, flush=True)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, " ".join(command))
        out.seek(0)
        return Ended(out.read(), notes)


def _table(header: list[str], rows: list[list[str]]) -> None:
    print("".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows)), flush=True)


def _flags(bindings: Sequence[str]) -> list[str]:
    return [f"--gin_param={binding}" for binding in bindings]


def steps(base: str, rows: int, length: int, bindings: Sequence[str]) -> None:
    papers = ["Experts.layer_share = 1.0", f"CPT.rows = {rows}", f"CPT.length = {length}"]
    bench, peers = _run("ring_jax", "bench", "--base", base, "--json", *_flags([*papers, *bindings])), {}
    hardware = json.loads(bench.out)["hardware"]
    try:  # What has been measured is printed, whatever becomes of PyTorch.
        if not hardware.startswith("1 x "):
            sys.exit("PyTorch's step uses one device. To compare with it, name one in CUDA_VISIBLE_DEVICES.")
        device = "cpu" if hardware.startswith("1 x cpu") else "cuda"
        for way, name in _PEERS.items():
            peers[name] = float(_run("benchmarks.gpu.peer", base, rows, length, device, way).out)
    finally:
        print_steps(bench, peers)


def print_steps(bench: Ended, peers: Mapping[str, float]) -> None:
    def row(name: str, rate: float, like: dict[str, Any]) -> list[str]:
        mfu = f"{like['mfu'] * rate / like['tokens_per_second']:.1%}" if like["mfu"] else "unknown"
        return [name, f"{rate:,.0f}", mfu]

    measured = json.loads(bench.out)
    ours = {name.upper(): one for name, one in measured["stages"].items()}
    ours["addressed CPT"] = measured["addressed_cpt"]
    rows = [row(name, one["tokens_per_second"], one) for name, one in ours.items()]
    rows[1:1] = [row(name, rate, ours["CPT"]) for name, rate in peers.items()]
    _table(["step", "tokens a second", "MFU"], rows)
    print(f"seconds from the start of `ring bench` to its CPT row, eight steps in: {bench.noted('CPT'):.0f}")
    print(f"seconds to its last row: {bench.noted('Addressed CPT'):.0f}")
    print("sampled tokens a second, in a batch of {batch}: {tokens_per_second:,.0f}".format(**measured["sampling"]))
    print(f"TFLOP/s of one large product: {measured['matmul_flops'] / 1e12:.3g}")
    print(f"hardware: {measured['hardware']}")


def job(base: str, folder: pathlib.Path, out: str, bindings: Sequence[str]) -> None:
    began = time.perf_counter()
    train = _run("ring_jax", "train", "--corpus", folder / _CORPUS, "--base", base, "--out", out, *_flags(bindings))
    trained, hardware = time.perf_counter(), [one for one in bindings if one.startswith("Hardware.")]
    report = _run("ring_jax", "eval", out, "--questions", folder / _QUESTIONS, "--json", *_flags(hardware)).out
    ended = time.perf_counter()
    minutes = {
        "preparing, loading and CPT": train.noted("Recited word for word"),
        "SFT, RL and the scorecard": trained - began - train.noted("Recited word for word"),
        "scoring the test questions": ended - trained,
        "in all": ended - began,
    }
    _table(["", "minutes"], [[name, f"{seconds / 60:.1f}"] for name, seconds in minutes.items()])
    print(f"seconds to CPT's first line of progress: {train.noted('CPT step'):.0f}")
    [described] = json.loads(_run("ring_jax", "info", out, "--json").out)["corpora"].values()
    print("units recited word for word: {recited:,} of {units:,}".format(**described["recital"]))
    recall = Estimate(**json.loads(report)["groups"]["all"]["evidence_recall"])
    print(f"evidence recall, on {recall.count:,} questions: {recall}")
    places = (line.rpartition(" on ")[2].rstrip(".\n") for _, line in train.notes if line.startswith("Training "))
    print(f"hardware: {next(places, 'unknown')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["steps", "kernels", "job"])
    parser.add_argument("--base", help="default: the config of Qwen3-1.7B")
    parser.add_argument("--rows", type=int, help="of a batch. Default: 8 in steps, 4 in kernels")
    parser.add_argument("--length", type=int, default=4096, help="of a row")
    parser.add_argument("--gin_param", action="append", default=[], metavar="BINDING")
    parser.add_argument("--folder", type=pathlib.Path, help=f"with {_CORPUS} and {_QUESTIONS}")
    parser.add_argument("--out", help="a new folder for the run")
    args = parser.parse_args()
    if args.part == "job":
        if not (args.base and args.folder and args.out and not os.path.exists(args.out)):
            parser.error("job needs --base, --folder, and an --out that does not exist yet.")
        if not all((args.folder / name).is_file() for name in (_CORPUS, _QUESTIONS)):
            parser.error(f"{args.folder} must hold {_CORPUS} and {_QUESTIONS}.")
    with tempfile.TemporaryDirectory() as scratch:
        pathlib.Path(scratch, "config.json").write_text(json.dumps(QWEN3_1_7B))
        base, os.environ["JAX_COMPILATION_CACHE_DIR"] = args.base or scratch, os.path.join(scratch, "compiled")
        try:
            if args.part == "steps":
                steps(base, args.rows or 8, args.length, args.gin_param)
            elif args.part == "kernels":
                print(_run("benchmarks.gpu.kernels", base, args.rows or 4, args.length, *args.gin_param).out, end="")
            else:
                job(base, args.folder, args.out, args.gin_param)
        except subprocess.CalledProcessError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
