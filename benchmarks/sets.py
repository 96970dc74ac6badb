"""Public question sets: a folder with corpus.jsonl.gz, and dev.jsonl.gz and test.jsonl.gz."""

import argparse
import dataclasses
import gzip
import json
import pathlib
import re
from collections.abc import Iterable, Sequence
from typing import Self, TypeVar

import ring_jax
from benchmarks import shortcuts
from ring_jax.answering.records import Answer, Query
from ring_jax.cli.allocator import keep_freed_memory
from ring_jax.cli.commands import keep_compiled_programs
from ring_jax.comparison.trials import spread
from ring_jax.corpus.records import Question, Unit, yes_or_no
from ring_jax.evaluation.matching import has_answer
from ring_jax.ring import Ring

T = TypeVar("T")

_RUN_OF_WORDS = 8
_FREE_TEXT = ("wixqa", "emanual", "techqa", "mtrag-cloud")


def _runs(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+", text.lower())
    return {tuple(words[at : at + _RUN_OF_WORDS]) for at in range(len(words) - _RUN_OF_WORDS + 1)}


@dataclasses.dataclass(frozen=True)
class Asked:
    query: Query
    gold: Question
    is_free_text: bool

    @classmethod
    def read(cls, file: pathlib.Path) -> list[Self]:
        asked = []
        with gzip.open(file, "rt", encoding="utf-8") as lines:
            for row in map(json.loads, lines):
                turns = (Answer(turn["question"], turn["answer"]) for turn in row.get("history", ()))
                documents = tuple(row.get("documents") or filter(None, [row.get("document")]))
                gold = Question(row["question"], tuple(row["answers"]), row.get("document"), documents=documents)
                asked.append(cls(Query.of(row["question"], turns), gold, file.parent.name in _FREE_TEXT))
        return asked

    def is_right(self, unit: Unit) -> bool:
        """It holds a gold answer. For free text: it is in a right document, and has eight words in a row of one."""
        if yes_or_no(self.gold.answers) is not None:
            return unit.source in self.gold.documents
        if not self.is_free_text:
            return has_answer(unit.content, self.gold.answers)
        return unit.source in self.gold.documents and any(_runs(unit.content) & _runs(x) for x in self.gold.answers)

    def has_right_evidence(self, answer: Answer) -> bool:
        evidence = answer.evidence
        return bool(answer.verified and evidence and self.is_right(Unit("", evidence.content, answer.source or "")))


def findable(asked: Iterable[Asked], units: Sequence[Unit]) -> list[Asked]:
    """Those with an answer. Of free text, only those that some unit is right for."""
    return [one for one in asked if one.gold.answers and (not one.is_free_text or any(map(one.is_right, units)))]


def spaced(rows: Sequence[T], most: int) -> list[T]:
    return [rows[number] for number in spread(most, len(rows))]


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("--out", type=pathlib.Path, required=True, help="keeps RAG's indexes, and what has been read")
    made.add_argument("--split", default="test")
    made.add_argument("--most", type=int, default=10**9, help="ask only this many of a set's questions, evenly spaced")
    made.add_argument("--unrecited", action="store_true", help="look units up, and do not recite them")
    made.add_argument("--gin_param", action="append", default=[])
    keep_freed_memory()
    keep_compiled_programs()
    return made


def loaded(name: str, args: argparse.Namespace) -> Ring:
    """From RUN or RUN:STAGE."""
    run, _, stage = name.partition(":")
    ring = ring_jax.load(run, stage=stage or None, gin_params=args.gin_param)
    shortcuts.remember_readings(ring.library, args.out / "readings.sqlite")
    if args.unrecited:
        shortcuts.look_units_up(ring)
    return ring


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))
