"""Measures ring-jax and each peer by turns, on the same cores. A ratio above 1 means that ring-jax is ahead.

Parts are added to those that --out already holds, and the table has them all.
"""

import argparse
import dataclasses
import itertools
import json
import os
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

from benchmarks.speed import bundles
from ring_jax.bundled import BUNDLED, DEMO_BASE
from ring_jax.cli import allocator
from ring_jax.console import warn

_GROUPS = {"memorise": ("our-memorising", "peer-memorising"), "decode": ("dense", "mixture")}
PARTS = ("step", *_GROUPS["memorise"], *_GROUPS["decode"], "kernels")
TARGETS = {
    "cpt_step": "none",
    "time_to_memorise": "5",
    "decode_32_dense": "2.0",
    "decode_32_mixture": "2.0",
    "kernel_packed": "2.0",
    "kernel_single": "0.9",
}
_FEWEST_UNITS = 200


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--corpus", default=BUNDLED / "demo_corpus.jsonl", help="default: the demo's")
    parser.add_argument("--documents", type=int, help="use only the corpus's first so many")
    parser.add_argument("--base", default=DEMO_BASE, help="a Llama model")
    parser.add_argument("--parts", nargs="*", choices=(*PARTS, *_GROUPS), default=PARTS)
    parser.add_argument("--peer-rates", nargs="+", type=float, default=[2e-3], help="the best of these counts")
    parser.add_argument("--peer-times", nargs="+", type=float, default=[5], help="multiples of our time to memorise")
    parser.add_argument("--eager", action="store_true", help="do not also try torch.compile, which takes minutes")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=pathlib.Path, default="build/speed.json")
    args = parser.parse_args()
    args.parts = {part for name in args.parts for part in _GROUPS.get(name, [name])}
    return args


def _measure(args: argparse.Namespace, scratch: pathlib.Path, so_far: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    import jax

    from benchmarks.speed import decoding, kernels, memorising, training
    from ring_jax import recipes
    from ring_jax.commands.plan.estimates import streams_of
    from ring_jax.corpus.readers import read_documents
    from ring_jax.model.base import Base
    from ring_jax.settings import Settings

    if "kernels" in args.parts:
        for kind in ("packed", "single"):
            yield f"kernel_{kind}", kernels.compare(kind, scratch / "dump")
    if args.parts == {"kernels"} or jax.default_backend() != "cpu":  # The other peers run on the CPU.
        return
    base, compiled = Base.find(args.base), not args.eager
    if {"step", *_GROUPS["memorise"]} & args.parts:
        documents, corpus = itertools.islice(read_documents(args.corpus), args.documents), scratch / "corpus.jsonl"
        corpus.write_text("".join(json.dumps({"id": x.id, "title": x.title, "text": x.text}) + "\n" for x in documents))
        contest = training.Contest(base, streams_of(base, recipes.resolved(Settings()), corpus, None, scratch / "data"))
    if "step" in args.parts or ("peer-memorising" in args.parts and "cpt_step" not in so_far):
        yield "cpt_step", contest.step(args.repeats, compiled=compiled)
    if "our-memorising" in args.parts or ("peer-memorising" in args.parts and "our_memorising" not in so_far):
        if len(contest.streams.data.units) < _FEWEST_UNITS:
            warn(f"The target of time_to_memorise is for {_FEWEST_UNITS} real units or more. Give a larger --corpus.")
        yield "our_memorising", memorising.ours(base, contest.streams)
    if "peer-memorising" in args.parts:  # The step has shown whether it is quicker compiled.
        seconds = {name: timing["seconds"] for name, timing in so_far["cpt_step"]["timings"].items()}
        quicker = compiled and seconds.get("torch.compile", seconds["eager"]) < seconds["eager"]
        own = so_far["our_memorising"]
        yield "time_to_memorise", memorising.compare(contest, own, args.peer_times, args.peer_rates, compiled=quicker)
    for kind in ("dense", "mixture"):
        if kind in args.parts:
            yield f"decode_32_{kind}", decoding.compare(base, args.repeats, dense=kind == "dense", compiled=compiled)


def main() -> None:
    args = _arguments()
    allocator.keep_freed_memory()  # As `ring` does. PyTorch gains from it too.
    args.out.parent.mkdir(parents=True, exist_ok=True)
    report = json.loads(args.out.read_text()) if args.out.exists() else {}
    ratios, parts = report.setdefault("ratios", {}), report.setdefault("details", {})
    setting = {"base": args.base, "corpus": str(args.corpus), "cores": len(os.sched_getaffinity(0))}
    with tempfile.TemporaryDirectory() as scratch:
        bundles.dump_to(pathlib.Path(scratch, "dump"))
        for name, result in _measure(args, pathlib.Path(scratch), parts) if args.parts else ():
            ratios |= {name: result.pop("ratio")} if "ratio" in result else {}
            parts[name] = json.loads(json.dumps(result | setting, default=dataclasses.asdict))
            args.out.write_text(json.dumps(report, indent=2) + "\n")
    print("| part | times as fast as the peer | target | measured |\n| --- | --- | --- | --- |")
    for name, target in TARGETS.items():
        if part := parts.get(name):
            ratio = part.get("shown", f"{ratios[name]:.2f}")
            print(f"| {name} | {ratio} | {target} | {part.get('measured', '')} |")


if __name__ == "__main__":
    main()
