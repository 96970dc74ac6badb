"""How often the finder's first unit is from the right document, when a real query is asked as a follow-up.

python -m benchmarks.followups RUN --corpus nq-1k/corpus.jsonl.gz --questions nq-1k/test.jsonl.gz

The follow-ups are made by rule, from the queries that name their document's title. The turn before is "Tell me about
TITLE", and the title's words become "it" or are left out. For a change of subject, the turn before is another query.
"""

import argparse
import dataclasses
from collections.abc import Sequence

import ring_jax
from benchmarks import shortcuts
from ring_jax.corpus import readers
from ring_jax.corpus.records import Question
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.corpus.text.words import terms
from ring_jax.data.chat import Turn
from ring_jax.scoring.intervals import proportion
from ring_jax.search.by_address import ByAddress
from ring_jax.search.conversation import standalone


def _without(question: str, title: str, stand_in: str) -> str | None:
    words, named = question.split(), set(terms(title))
    places = [at for at, word in enumerate(words) if named.intersection(terms(word))]
    if not places or not terms(" ".join(words[: places[0]] + words[places[-1] + 1 :])):
        return None
    first = places[0] - (places[0] > 0 and words[places[0] - 1] == "the")
    return " ".join(filter(None, [*words[:first], stand_in, *words[places[-1] + 1 :]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    for name in ("corpus", "questions"):
        parser.add_argument(f"--{name}", required=True)
    args = parser.parse_args()
    ring, gold = ring_jax.load(args.run), [*readers.read_questions(args.questions)]
    titles = {document.id: document.title for document in readers.read_documents(args.corpus)}
    way, units = ByAddress(ring.memory), Prepared(ring.folder.prepared).units
    shortcuts.look_units_up(ring)

    def right(typed: Sequence[str], rows: Sequence[Question]) -> list[bool]:
        found = way.find(typed, dataclasses.replace(ring.settings.search, width=1, threshold=0))
        sources = ([units[lead.cue].source for lead in leads if isinstance(lead.cue, int)] for leads in found)
        return [row.document in own for row, own in zip(rows, sources, strict=True)]

    kinds = {
        name: [
            (f"Tell me about {title}", typed, row)
            for row in gold
            if (typed := _without(row.question, title := titles[row.document or ""], stand_in))
        ]
        for name, stand_in in (('with "it"', "it"), ("with the subject left out", ""))
    }
    kinds["a change of subject"] = [(gold[at - len(gold) // 2].question, x.question, x) for at, x in enumerate(gold)]
    print("| follow-up | queries | with no history | with it | the whole query |\n" + "| --- " * 5 + "|")
    for name, cases in kinds.items():
        before, asked, rows = zip(*cases, strict=True)
        understood = standalone(way, asked, [(Turn("user", text),) for text in before], ring.memory.catalog.location)
        cells = (proportion(right(one, rows)) for one in (asked, understood, [row.question for row in rows]))
        print(f"| {name} | {len(rows)} | {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
