"""Measures ring-jax and each peer in one process, on the same cores. A ratio above 1 means that ring-jax is ahead."""

import argparse
import dataclasses
import json
import os
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

from benchmarks.speed import bundles
from ring_jax.bundled import BUNDLED, DEMO_BASE
from ring_jax.cli import allocator

PARTS = ("step", "memorise", "decode", "kernels")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--corpus", default=BUNDLED / "demo_corpus.jsonl", help="default: the demo's")
    parser.add_argument("--base", default=DEMO_BASE, help="a Llama model")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peer-rates", nargs="+", type=float, default=[2e-3, 4e-3], help="the best of these counts")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=pathlib.Path, default="build/speed.json")
    return parser.parse_args()


def _measure(args: argparse.Namespace, scratch: pathlib.Path) -> Iterator[tuple[str, dict[str, Any]]]:
    import jax

    from benchmarks.speed import decoding, kernels, training
    from ring_jax.config.settings import Settings
    from ring_jax.jobs.estimates import streams_of
    from ring_jax.model.base import Base

    if "kernels" in args.parts:
        for kind in ("packed", "single"):
            yield f"kernel_{kind}", kernels.compare(kind, scratch / "dump")
    if set(args.parts) == {"kernels"} or jax.default_backend() != "cpu":  # The other peers run on the CPU.
        return
    base = Base.find(args.base)
    contest = training.Contest(base, streams_of(base, Settings(), args.corpus, None, scratch / "data"))
    compiled = False
    if {"step", "memorise"} & set(args.parts):  # The step shows whether the peer should memorise compiled.
        yield "cpt_step", (step := contest.step(args.repeats))
        compiled = step["timings"]["torch.compile"].seconds < step["timings"]["eager"].seconds
    if "memorise" in args.parts:
        yield "time_to_memorise", contest.memorise(args.peer_rates, compiled=compiled)
    if "decode" in args.parts:
        for batch, result in decoding.compare(base, (1, 32), args.repeats, compiled=True).items():
            yield f"decode_{batch}", result


def main() -> None:
    args = _arguments()
    allocator.keep_freed_memory()  # As `ring` does. PyTorch gains from it too.
    args.out.parent.mkdir(parents=True, exist_ok=True)
    cores = len(os.sched_getaffinity(0))
    report: dict[str, Any] = {
        "ratios": {},
        "base": args.base,
        "corpus": str(args.corpus),
        "cores": cores,
        "details": {},
    }
    print("| part | times as fast as the peer |\n| --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        bundles.dump_to(pathlib.Path(scratch, "dump"))
        for name, result in _measure(args, pathlib.Path(scratch)):
            report["ratios"][name], report["details"][name] = result.pop("ratio"), result
            args.out.write_text(json.dumps(report, indent=2, default=dataclasses.asdict) + "\n")
            print(f"| {name} | {report['ratios'][name]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
