"""Seconds from starting `ring ask` to the first recalled text and to its end, and the same once the model is loaded.

python -m benchmarks.latency runs/demo "A question?"
"""

import argparse
import statistics
import subprocess
import sys
import time

import ring_jax
from ring_jax.cli.allocator import keep_freed_memory
from ring_jax.cli.printing import answer_text
from ring_jax.search.records import Answer
from ring_jax.workflows.loading import Ring

_REPEATS = 3


def _command(*words: str) -> tuple[float, float]:
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "ring_jax", "ask", *words], stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.read(1), "It printed nothing."
        first = time.perf_counter() - began
        process.stdout.read()
    assert process.returncode == 0
    return first, time.perf_counter() - began


def _loaded(ring: Ring, question: str, single_pass: bool) -> tuple[float, float]:
    began, moments = time.perf_counter(), []

    def watch(answer: Answer) -> None:
        if answer_text(answer, whole=False):
            moments.append(time.perf_counter())

    ring.ask(question, single_pass=single_pass, watch=watch)
    return moments[0] - began, time.perf_counter() - began


def _later(times: list[tuple[float, float]]) -> str:
    """The median of the tries after the first, which compiles."""
    return " | ".join(f"{statistics.median(column):.1f}" for column in zip(*times[1:], strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("question")
    args = parser.parse_args()
    keep_freed_memory()
    ring = ring_jax.load(args.run)
    print("| | command: first | whole | loaded: first | whole |\n" + "| --- " * 5 + "|")
    for name, flags in (("single pass", ["--single-pass"]), ("default", [])):
        commands = [_command(args.run, args.question, *flags) for _ in range(1 + _REPEATS)]
        loaded = [_loaded(ring, args.question, bool(flags)) for _ in range(1 + _REPEATS)]
        print(f"| {name} | {_later(commands)} | {_later(loaded)} |", flush=True)


if __name__ == "__main__":
    main()
