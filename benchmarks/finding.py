"""How well runs find, beside RAG's retrievers on the same units.

    python -m benchmarks.finding SET=RUN ... --out OUT [--finder-alone] [--reworded]

The finder alone recites nothing, and nor does --unrecited. For those, a run with CPT.steps = 0 will do.
"""

import collections
import dataclasses
import pathlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np

import ring_jax
from benchmarks import sets
from benchmarks.rewording import REWORDINGS
from benchmarks.sets import Asked
from ring_jax.answering.library import Library
from ring_jax.answering.records import Query
from ring_jax.asking import passages
from ring_jax.comparison.parts.picking import Picking
from ring_jax.comparison.rivals import Rivals
from ring_jax.corpus.records import Unit
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.evaluation.intervals import paired_difference
from ring_jax.ring import Ring

_TOP = 4
_RETRIEVERS = ("rag-hybrid", "rag-rerank")
Flags = dict[str, list[bool]]
Found = Sequence[Sequence[Unit]]


def _table(title: str, by_set: Mapping[str, Flags], reference: str) -> None:
    names = [*dict.fromkeys(name for flags in by_set.values() for name in flags)]
    if len(by_set) > 1:
        by_set = {
            **by_set,
            "together": {x: [flag for own in by_set.values() for flag in own.get(x, ())] for x in names},
        }
    sets.header(title, "questions", *names, f"{names[0]} less {reference}, paired")
    for name, flags in by_set.items():
        cells = (f"{np.mean(flags[one]):.1%}" if one in flags else "" for one in names)
        sets.row(name, len(flags[reference]), *cells, paired_difference(flags[names[0]], flags[reference]))


def _hits(asked: Sequence[Asked], found: Found, top: int = _TOP) -> list[bool]:
    return [any(map(one.is_right, own[:top])) for one, own in zip(asked, found, strict=True)]


def _finding(library: Library, ring: Ring, units: Sequence[Unit]) -> Callable[[Sequence[Query]], Found]:
    search = ring.settings.search.for_passages(_TOP)
    return lambda queries: [
        [units[x.cue] for x in own if isinstance(x.cue, int)] for own in library.finder.find(queries, search)
    ]


def _with_bm25(ring: Ring, rivals: Rivals) -> Ring:
    """`rag-pick`, as a run."""
    picking, twin = rivals["rag-pick"].reader, dataclasses.replace(ring)
    assert isinstance(picking, Picking)
    picking.library.reader, vars(twin)["library"] = ring.library.reader, picking.library
    return twin


def _joined(query: Query) -> Query:
    return Query(" ".join([*(turn.content for turn in query.history if turn.role == "user"), query.question]))


def _hops(asked: Sequence[Asked], pair: Mapping[str, Ring], retrieved: Mapping[str, Found]) -> Flags:
    found = {name: [[unit.source for unit in own] for own in units] for name, units in retrieved.items()}
    for name, ring in pair.items():
        each = passages(ring.recipe, ring.library, [one.query for one in asked], ring.settings.search, _TOP)
        found = {name: [[one.source or "" for one in own] for own in each]} | found
    return {
        name: [{*one.gold.documents} <= {*its} for one, its in zip(asked, own, strict=True)]
        for name, own in found.items()
    }


def main() -> None:
    parser = sets.parser(__doc__)
    parser.add_argument("pairs", nargs="+", metavar="SET=RUN")
    parser.add_argument("--finder-alone", action="store_true")
    parser.add_argument("--reworded", action="store_true", help="also ask the finder in other ways")
    parser.add_argument("--rivals", default=",".join(_RETRIEVERS))
    args = parser.parse_args()
    tables: dict[tuple[str, str], dict[str, Flags]] = collections.defaultdict(dict)
    for folder, run in ((pathlib.Path(one.partition("=")[0]), one.partition("=")[2]) for one in args.pairs):
        ring, params = sets.loaded(run, args), [f"Retrieval.k = {_TOP}", f"Retrieval.reranked = {_TOP}"]
        rivals = ring_jax.rivals(
            ring.folder.root, folder / "corpus.jsonl.gz", args.out / folder.name, gin_params=params
        )
        units, bm25 = [*Prepared(ring.folder.prepared).units], _with_bm25(ring, rivals)
        asked = sets.spaced(sets.findable(Asked.read(folder / f"{args.split}.jsonl.gz"), units), args.most)
        queries, texts = [one.query for one in asked], [one.query.question for one in asked]
        by_keys, by_words = _finding(ring.library, ring, units), _finding(bm25.library, ring, units)
        found = {"ring": by_keys(queries), "BM25": by_words([*map(Query, texts)])}
        if any(one.history for one in queries):
            found["BM25, all turns joined"] = by_words([*map(_joined, queries)])
        for name in filter(None, args.rivals.split(",")):
            found[name] = [[hit.unit for hit in hits] for hits in rivals[name].find(texts)]

        if folder.name == "hotpotqa":
            alone = {"ring's finder alone" if name == "ring" else name: own for name, own in found.items()}
            flags = _hops(asked, {"rag-pick": bm25, "ring": ring}, alone)
            tables["both documents among four passages", "BM25"][folder.name] = flags
            continue
        tables["a right unit in the top 4", "BM25"][folder.name] = {x: _hits(asked, own) for x, own in found.items()}
        for name, reword in REWORDINGS.items() if args.reworded else ():
            rng = np.random.default_rng(0)
            other = [Query(reword(text, rng)) for text in texts]
            flags = {"ring": _hits(asked, by_keys(other)), "BM25": _hits(asked, by_words(other))}
            tables["the top 4, reworded", "BM25"][f"{folder.name}, {name}"] = flags
        if args.finder_alone:
            tables["a right unit first", "BM25"][folder.name] = {x: _hits(asked, own, 1) for x, own in found.items()}
            continue
        for title, changes in (("evidence recall", {}), ("the same, never declining", {"threshold": 0})):
            answered = {name: one.answer(queries, **changes) for name, one in (("ring", ring), ("rag-pick", bm25))}
            flags = {name: [*map(Asked.has_right_evidence, asked, own)] for name, own in answered.items()}
            flags |= {name: _hits(asked, own, 1) for name, own in found.items() if changes and name in _RETRIEVERS}
            tables[title, "rag-pick"][folder.name] = flags
    for (title, reference), by_set in tables.items():
        _table(title, by_set, reference)


if __name__ == "__main__":
    main()
