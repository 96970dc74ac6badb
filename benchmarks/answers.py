"""How well runs answer, and how well they know when not to.

    python -m benchmarks.answers SET RUN[:STAGE] ... --out OUT [--rivals rag-pick,rag-rerank] [--foreign SET]

The runs must be of that set's corpus. Differences are from the first row, on the same questions.
"""

import argparse
import pathlib
from collections.abc import Sequence

import numpy as np

import ring_jax
from benchmarks import sets, shortcuts
from benchmarks.sets import Asked
from ring_jax.answering.readers import yes_or_no_in
from ring_jax.answering.records import Answer
from ring_jax.corpus.records import yes_or_no
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.evaluation.intervals import mean, paired_difference, proportion
from ring_jax.evaluation.scores import measure
from ring_jax.ring import Ring
from ring_jax.training.preparing import read_general

_ANSWERED, _LOST = 0.7, 0.05


def _columns(asked: Sequence[Asked], answers: Sequence[Answer]) -> list[list[float]]:
    pairs = [*zip(asked, answers, strict=True)]
    scored = [[measure(one.gold, answer)[name] for one, answer in pairs] for name in ("has_answer", "f1")]
    return [[one.has_right_evidence(answer) for one, answer in pairs], *scored]


def _sureness(answers: Sequence[Answer]) -> np.ndarray:
    return np.array([one.confidence or 0 for one in answers])


def _declining(ring: Ring, asked: Sequence[Asked], unanswerable: Sequence[Asked], args: argparse.Namespace) -> None:
    """Each trade-off is given at the default threshold, and at the one that meets a stated cost."""
    questions = [one.query for one in asked]
    usual, always = ring.answer(questions), ring.answer(questions, threshold=0)
    if unanswerable:
        theirs = ring.answer([one.query for one in unanswerable], threshold=0)
        declined = proportion(one.declined for one in ring.answer([one.query for one in unanswerable]))
        print(f"Declined, of {len(unanswerable)} questions with no answer: {declined}")
        print(f"Answered, of the {len(asked)} others: {proportion(not one.declined for one in usual)}")
        least = np.quantile(_sureness(always), 1 - _ANSWERED)
        print(f"Declined, at the threshold that answers 70% of the others: {proportion(_sureness(theirs) < least)}")
    if args.foreign:
        read = Asked.read(args.foreign / f"{args.split}.jsonl.gz")
        others = [one.query for one in read if ring.library.catalog.coverage(one.gold.document) is None]
        theirs, right = ring.answer(sets.spaced(others, args.foreign_most)), np.array(_columns(asked, always)[1], bool)
        print(f"Declined, of {len(theirs)} questions about other documents: {proportion(x.declined for x in theirs)}")
        print(f"Right answers that declining loses: {proportion(~np.array(_columns(asked, usual)[1], bool)[right])}")
        least = np.quantile(_sureness(usual)[right], _LOST)
        print(f"Declined, at the threshold that loses 5% of them: {proportion(_sureness(theirs) < least)}")
    if args.general:
        answers = ring.ask_all(sets.spaced([one.prompt for one in read_general(args.general)], args.foreign_most))
        print(f"Declined, of {len(answers)} general requests: {proportion(one.declined for one in answers)}")
    if verdicts := [bool(yes_or_no(one.gold.answers)) for one in asked if yes_or_no(one.gold.answers) is not None]:
        said = [(one, yes_or_no_in(its.answer)) for one, its in zip(asked, always, strict=True)]
        print(f"Answered with a yes or a no, and not the sentence alone: {proportion(bool(its) for _, its in said)}")
        print(f"The commoner of yes and no: {max(np.mean(verdicts), 1 - np.mean(verdicts)):.1%}")


def main() -> None:
    parser = sets.parser(__doc__)
    parser.add_argument("set", type=pathlib.Path)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--rivals", default="")
    parser.add_argument("--always-search", action="store_true", help="also answer with no declining")
    parser.add_argument("--foreign", type=pathlib.Path, help="also ask this set's questions about other documents")
    parser.add_argument("--general", help="also make these requests, which need no documents")
    parser.add_argument("--foreign-most", type=int, default=10**9, help="of each of those two")
    args = parser.parse_args()
    read, rows = sets.spaced(Asked.read(args.set / f"{args.split}.jsonl.gz"), args.most), dict[str, Sequence[Answer]]()
    for name in args.runs:
        ring, label = sets.loaded(name, args), pathlib.Path(name).name
        asked = sets.findable(read, [*Prepared(ring.folder.prepared).units])
        rows[label] = ring.answer([one.query for one in asked])
        if args.always_search:
            rows[f"{label}, never declining"] = ring.answer([one.query for one in asked], threshold=0)
        if name == args.runs[0]:
            print(f"Questions that are scored: {len(asked)} of {len(read)}")
            _declining(ring, asked, [one for one in read if not one.gold.answers], args)
    if args.rivals:
        rivals = ring_jax.rivals(args.runs[0], args.set / "corpus.jsonl.gz", args.out / args.set.name)
        shortcuts.remember_readings(rivals.library, args.out / "readings.sqlite")
        rows |= {name: rivals[name].ask_all([one.query.question for one in asked]) for name in args.rivals.split(",")}

    sets.header("", "evidence recall", "paired", "HasAnswer", "paired", "F1", "paired", "words")
    first = _columns(asked, next(iter(rows.values())))
    for at, (name, answers) in enumerate(rows.items()):
        pairs = zip(_columns(asked, answers), first, strict=True)
        cells = [cell for own, its in pairs for cell in (mean(own), paired_difference(own, its) if at else "")]
        sets.row(name, *cells, f"{np.mean([len(one.answer.split()) for one in answers if not one.declined] or 0):.1f}")


if __name__ == "__main__":
    main()
