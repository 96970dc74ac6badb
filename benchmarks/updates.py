"""Ten updates in a row, each of which rewrites 1% of a run's documents.

python -m benchmarks.updates RUN --data nq-1k --spare nq-4k --out OUT

A rewritten document keeps its id, and gets the title and text of one from --spare that the run has never seen, so all
of its units are new. RUN is copied, and the copy is kept after the first update and after the last. Each update is
timed as a whole command. --part runs the timing or the scoring alone.
"""

import argparse
import json
import pathlib
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence

import numpy as np

import ring_jax
from ring_jax.answering.rehearsal import recited
from ring_jax.cli.allocator import keep_freed_memory
from ring_jax.cli.commands import keep_compiled_programs
from ring_jax.corpus import readers
from ring_jax.corpus.readers import read_gold
from ring_jax.corpus.records import Document, Question
from ring_jax.evaluation.intervals import paired_difference, proportion
from ring_jax.evaluation.scores import measure
from ring_jax.ring import Ring

_ROUNDS, _SHARE, _TIMED_SEARCHES = 10, 0.01, 16

Swaps = dict[Document, Document]


def _swaps(documents: Sequence[Document], spare: Sequence[Document], asked: Sequence[Question]) -> list[Swaps]:
    """The new documents are ones that have a real query."""
    rng, each = np.random.default_rng(0), round(_SHARE * len(documents))
    titles, wanted = {one.title for one in documents}, {one.document for one in asked}
    fresh = [one for one in spare if one.id in wanted and one.title not in titles]
    pairs = zip(rng.permutation(len(documents)), rng.permutation(len(fresh))[: each * _ROUNDS], strict=False)
    chosen = [(documents[old], fresh[new]) for old, new in pairs]
    return [dict(chosen[: each * rounds]) for rounds in range(_ROUNDS + 1)]


def _update(run: pathlib.Path, documents: Sequence[Document], swaps: Swaps) -> float:
    file = run.with_name("corpus.jsonl")
    rows = ({"id": old.id, "title": new.title, "text": new.text} for old in documents for new in [swaps.get(old, old)])
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "ring_jax", "update", run, "--corpus", file], check=True, stdout=sys.stderr)
    return time.perf_counter() - began


def _recall(ring: Ring, gold: Sequence[Question]) -> list[bool]:
    answers = ring.ask_all([one.question for one in gold], max_general_tokens=1)
    return [bool(measure(*pair)["evidence_recall"]) for pair in zip(gold, answers, strict=True)]


def _old_text_recalled(ring: Ring, swaps: Swaps, documents: Sequence[Document]) -> int:
    """Each old document is searched for by its own opening. Eight words in a row count, unless another has them."""

    def runs(text: str) -> set[tuple[str, ...]]:
        return set(zip(*(text.split()[start:] for start in range(8)), strict=False))

    current = set().union(*(runs(swaps.get(one, one).text) for one in documents))
    found = ring.search_all([f"{old.title} {old.text[:120]}" for old in swaps], top=1)
    pairs = zip(swaps, found, strict=True)
    return sum(any(runs(one.content) & runs(old.text) - current for one in passages) for old, passages in pairs)


def _search_seconds(rings: Sequence[Ring], questions: Sequence[str]) -> np.ndarray:
    """The runs take turns, and each has the quicker of two tries, since the first may compile."""

    def seconds(ring: Ring, question: str) -> float:
        began = time.perf_counter()
        ring.search(question, top=1)
        return time.perf_counter() - began

    return np.min([[[seconds(ring, one) for ring in rings] for one in questions] for _ in range(2)], axis=0).mean(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    for name in ("data", "spare", "out"):
        parser.add_argument(f"--{name}", required=True, type=pathlib.Path)
    parser.add_argument("--part", choices=("timing", "scoring"))
    args = parser.parse_args()
    keep_freed_memory()
    keep_compiled_programs()
    documents, spare = ([*readers.read_documents(one / "corpus.jsonl.gz")] for one in (args.data, args.spare))
    gold, of_spare = (read_gold(one / "test.jsonl.gz") for one in (args.data, args.spare))
    swaps, runs = _swaps(documents, spare, of_spare), {0: args.run, 1: args.out / "first", _ROUNDS: args.out / "last"}
    replaced = {old.id for old in swaps[-1]}
    rest = [one for one in gold if one.document not in replaced]

    if args.part != "scoring":
        last, seconds = shutil.copytree(args.run, args.out / "last"), [0.0] * _ROUNDS
        for number in range(_ROUNDS):
            seconds[number] = _update(last, documents, swaps[number + 1])
            if not number:
                shutil.copytree(last, runs[1])
        print(f"seconds for the first update: {seconds[0]:.0f}")
        print(f"seconds for each of the {_ROUNDS}, mean (longest): {np.mean(seconds):.0f} ({max(seconds):.0f})")
        rings = [ring_jax.load(runs[rounds]) for rounds in (0, _ROUNDS)]
        before, after = _search_seconds(rings, [one.question for one in rest[:_TIMED_SEARCHES]])
        print(f"seconds for a search, before them and after: {before:.2f} and {after:.2f}\n", flush=True)
    if args.part == "timing":
        return

    first = _recall(original := ring_jax.load(args.run), rest)
    print("| after | new units word for word | recall on them | old text recalled | recall on the rest | change |")
    print("| --- " * 6 + "|")
    old = f"{_old_text_recalled(original, swaps[1], documents)} of {len(swaps[1])}"
    print(f"| no update | | | {old} | {proportion(first)} | |")
    for rounds in (1, _ROUNDS):
        ring, own = ring_jax.load(runs[rounds]), swaps[rounds]
        [memory], now = ring.memories, _recall(ring, rest)
        assert memory.directory is not None and original.memories[0].directory is not None
        new = np.flatnonzero(~np.isin(memory.directory.fingerprints, original.memories[0].directory.fingerprints))
        cells = (
            f"{len(recited(memory, new))} of {len(new)}",
            proportion(_recall(ring, [one for one in of_spare if one.document in {x.id for x in own.values()}])),
            f"{_old_text_recalled(ring, own, documents)} of {len(own)}",
            proportion(now),
            paired_difference(now, first),
        )
        print(f"| {rounds} update{'s' if rounds > 1 else ''} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
