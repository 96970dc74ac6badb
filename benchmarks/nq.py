"""Evidence recall on real search queries, beside RAG's retrievers on the same units.

python -m benchmarks.nq RUN --corpus nq-1k/corpus.jsonl.gz --questions nq-1k/test.jsonl.gz --out OUT

A question counts if its one passage holds a gold answer, and RING's must be verified too. The first table is of
finding alone: it looks the finder's units up in the run's data/, so a run with CPT.steps = 0 will do for it.
"""

import argparse
import dataclasses
import pathlib
from collections.abc import Mapping, Sequence

import ring_jax
from benchmarks import shortcuts
from ring_jax.cli.allocator import keep_freed_memory
from ring_jax.cli.commands import keep_compiled_programs
from ring_jax.corpus.records import Question
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.evaluation.evaluate import read_gold
from ring_jax.evaluation.scores import measure
from ring_jax.model.index import LEAST_SHARE
from ring_jax.ring import Ring
from ring_jax.scoring.intervals import paired_difference, proportion
from ring_jax.scoring.matching import has_answer
from ring_jax.search.answering import recall
from ring_jax.search.by_address import ByAddress
from ring_jax.search.choice import decided
from ring_jax.search.records import Answer, Recollection, Verdict
from ring_jax.search.settings import Search

_TOP = 8


def _table(title: str, columns: Mapping[str, Sequence[bool]], reference: str) -> None:
    print(f"\n| {title} | | less {reference}'s, paired |\n| --- | --- | --- |")
    for name, flags in columns.items():
        difference = "" if name == reference else paired_difference(flags, columns[reference])
        print(f"| {name} | {proportion(flags)} | {difference} |", flush=True)


def _holds(texts: Sequence[Sequence[str]], gold: Sequence[Question], top: int) -> list[bool]:
    return [any(has_answer(text, one.answers) for text in own[:top]) for own, one in zip(texts, gold, strict=True)]


def _found(ring: Ring, questions: Sequence[str]) -> list[list[str]]:
    units = Prepared(ring.folder.prepared).units
    search = dataclasses.replace(ring.settings.search, width=_TOP, margin=1e9, threshold=0)
    leads = ByAddress(ring.memory).find(questions, search)
    return [[units[lead.cue].content for lead in own if isinstance(lead.cue, int)] for own in leads]


def _decided(question: str, verdicts: Mapping[Recollection, Verdict] | None, search: Search) -> Answer:
    """As `ask` decides, from a search that went on however little of the question a unit held."""
    share = max((one.lead.share for one in verdicts or () if one.lead), default=0)
    return (
        decided(question, verdicts, search)
        if verdicts and (share >= LEAST_SHARE or not search.threshold)
        else Answer(question)
    )


def _megabytes(run: str) -> float:
    files = (path for path in pathlib.Path(run).rglob("*") if path.relative_to(run).parts[0] != "data")
    return sum(file.stat().st_size for file in files if file.is_file()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    for name in ("corpus", "questions", "out"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--rivals", default="rag-bm25,rag-dense,rag-rerank")
    parser.add_argument("--finding-alone", action="store_true")
    parser.add_argument("--unrecited", action="store_true", help="look units up, and do not recite them")
    parser.add_argument("--stage")
    parser.add_argument("--gin_param", action="append", default=[])
    args = parser.parse_args()
    keep_freed_memory()
    keep_compiled_programs()
    ring, gold = ring_jax.load(args.run, stage=args.stage, gin_params=args.gin_param), read_gold(args.questions)
    questions, params = [one.question for one in gold], [f"Retrieval.k = {_TOP}"]
    print(f"{ring.memory.shape.units:,} units, {len(gold):,} questions, {_megabytes(args.run):.0f} MB without data/.")

    rivals = ring_jax.rivals(args.run, args.corpus, args.out, gin_params=[*params, *args.gin_param])
    names = ["rag-bm25"] if args.finding_alone else args.rivals.split(",")
    found = {name: [[hit.unit.content for hit in hits] for hits in rivals[name].find(questions)] for name in names}
    del rivals
    alone = {"finder": _found(ring, questions), "rag-bm25": found["rag-bm25"]}
    for top in (1, _TOP):
        _table(f"in the top {top}", {name: _holds(texts, gold, top) for name, texts in alone.items()}, "rag-bm25")
    if args.finding_alone:
        return

    if args.unrecited:
        shortcuts.look_units_up(ring)
    search, columns = ring.settings.search, dict[str, Sequence[bool]]()
    verdicts = recall(ring.memory, questions, always := dataclasses.replace(search, threshold=0))
    for name, settings in {"ring": search, "ring --always-search": always}.items():
        answers = (_decided(*pair, settings) for pair in zip(questions, verdicts, strict=True))
        columns[name] = [bool(measure(*pair)["evidence_recall"]) for pair in zip(gold, answers, strict=True)]
    _table("evidence recall", columns | {name: _holds(texts, gold, 1) for name, texts in found.items()}, "rag-bm25")


if __name__ == "__main__":
    main()
