"""Worlds of invented towns, with their documents and questions."""

import dataclasses
import itertools
import json
import pathlib
import random
from collections.abc import Sequence
from typing import Self

from benchmarks.facts import language
from benchmarks.facts.language import Split
from ring_jax.corpus.records import Unit

FACTS_PER_UNIT = 3
UNITS_PER_TOWN = len(language.RELATIONS) // FACTS_PER_UNIT
_GENERAL_REQUESTS = 512
_ASKINGS = 6  # Asked once, a fact is learned in that one wording.


def _names(parity: int) -> tuple[str, ...]:
    pairs = itertools.product(enumerate(language.NAME_WORDS), repeat=2)
    return tuple(f"{first} {second}" for (i, first), (j, second) in pairs if (i + j) % 2 == parity)


# They have every word in common and no name, so the base model cannot have met an injected fact.
PRETRAINING_NAMES, INJECTED_NAMES = _names(0), _names(1)


@dataclasses.dataclass(frozen=True)
class Fact:
    relation: str
    value: str
    unit: Unit
    taught: bool
    """Training questions ask about it. One fact of every unit is left to the documents and the probes."""


@dataclasses.dataclass(frozen=True)
class Query:
    fact: Fact
    reverse: bool
    """It gives the value and asks for the town, so the unit's title cannot be copied from the question."""
    question: str

    @property
    def answer(self) -> str:
        return self.fact.unit.title if self.reverse else self.fact.value


def town_facts(names: Sequence[str], rng: random.Random) -> list[Fact]:
    """The facts of the town `names[0]`. Their order is random, so a relation does not give its unit away."""
    town, *values = names
    pairs = list(zip(rng.sample(list(language.RELATIONS), len(values)), values, strict=True))
    facts = []
    for start in range(0, len(pairs), FACTS_PER_UNIT):
        group = pairs[start : start + FACTS_PER_UNIT]
        unit = Unit(town, " ".join(language.sentence(town, *pair) for pair in group), town)
        untaught = rng.choice(group)
        facts += [Fact(*pair, unit, taught=pair != untaught) for pair in group]
    return facts


def ask(fact: Fact, reverse: bool, split: Split, rng: random.Random) -> Query:
    wording = rng.choice((language.REVERSE if reverse else language.FORWARD)[split])
    noun = rng.choice((fact.relation, language.RELATIONS[fact.relation]))
    return Query(fact, reverse, wording.format(relation=noun, town=fact.unit.title, value=fact.value))


@dataclasses.dataclass(frozen=True)
class World:
    seed: int
    facts: tuple[Fact, ...]

    @classmethod
    def generate(cls, seed: int, units: int) -> Self:
        """No name occurs twice, so every question has one answer."""
        each = 1 + len(language.RELATIONS)
        most = len(INJECTED_NAMES) // each * UNITS_PER_TOWN
        if units % UNITS_PER_TOWN or not 0 < units <= most:
            raise ValueError(f"A world has a multiple of {UNITS_PER_TOWN} units, up to {most}, not {units}.")
        rng = random.Random(f"world {seed}")
        names = rng.sample(INJECTED_NAMES, units // UNITS_PER_TOWN * each)
        towns = (town_facts(names[start : start + each], rng) for start in range(0, len(names), each))
        return cls(seed, tuple(itertools.chain.from_iterable(towns)))

    def training_queries(self) -> list[Query]:
        rng = random.Random(f"train {self.seed}")
        asked = itertools.product((fact for fact in self.facts if fact.taught), (False, True), range(_ASKINGS))
        return list(dict.fromkeys(ask(fact, reverse, "train", rng) for fact, reverse, _ in asked))

    def held_out_queries(self, split: Split, count: int) -> list[Query]:
        """Up to `count` questions, on taught and untaught facts alike."""
        rng = random.Random(f"{split} {self.seed}")
        asked = list(itertools.product(self.facts, (False, True)))
        return [ask(fact, reverse, split, rng) for fact, reverse in rng.sample(asked, min(count, len(asked)))]

    def write(self, folder: pathlib.Path) -> dict[str, pathlib.Path]:
        """What `ring_jax.train` is given, by the names of its arguments. No held-out question is ever written."""
        units = dict.fromkeys(fact.unit for fact in self.facts)
        rng = random.Random(f"general {self.seed}")
        tables = {
            "corpus": [
                {"id": town, "title": town, "text": " ".join(unit.content for unit in its)}
                for town, its in itertools.groupby(units, key=lambda unit: unit.title)
            ],
            "questions": [_question_row(query) for query in self.training_queries()],
            "general": [
                dict(zip(("prompt", "response"), language.general_exchange(rng), strict=True))
                for _ in range(_GENERAL_REQUESTS)
            ],
        }
        folder.mkdir(parents=True, exist_ok=True)
        paths = {name: folder / f"{name}.jsonl" for name in tables}
        for name, rows in tables.items():
            paths[name].write_text("".join(json.dumps(row) + "\n" for row in rows))
        return paths


def _question_row(query: Query) -> dict[str, str]:
    fact, town = query.fact, query.fact.unit.title
    reference = language.sentence(town, fact.relation, fact.value)
    return {"question": query.question, "answer": query.answer, "document": town, "reference": reference}
