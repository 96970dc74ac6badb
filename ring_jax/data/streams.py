"""The endless, deterministic streams of examples that the stages train on."""

import dataclasses
import functools
from collections.abc import Sequence

import grain
import numpy as np

from ring_jax.corpus.questions.probes import Use, make_probe
from ring_jax.corpus.records import Instruction, Triple
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.corpus.text import markup
from ring_jax.data import examples
from ring_jax.data.chat import Chat
from ring_jax.data.directory import Directory
from ring_jax.data.examples import Example
from ring_jax.data.lessons import Course
from ring_jax.data.pieces import Pieces
from ring_jax.data.shape import UnitShape

Views = Sequence[tuple[float, float]]
"""Each DCA view's share of target tokens, and its weight in the loss."""
# Grain shuffles by walking a 16-bit cipher until it lands in range, which for fewer items takes milliseconds each.
_FEW = 16


@dataclasses.dataclass(frozen=True)
class Stream:
    items: grain.MapDataset
    epoch: float
    """How many items make one epoch."""


def shuffled(source: Sequence | np.ndarray, seed: int) -> grain.MapDataset:
    """Without end, in a new order each time round."""
    size, items = max(len(source), 1), grain.MapDataset.source(source if len(source) else [None]).seed(seed)
    if size >= _FEW:
        return items.shuffle().repeat()

    def drawn(index: int, _: object) -> object:
        return items[int(np.random.default_rng([seed, index // size]).permutation(size)[index % size])]

    return items.repeat().map_with_index(drawn)


def mix(*streams: Stream) -> Stream:
    """Interleaves streams so that they finish an epoch together."""
    parts = [stream for stream in streams if stream.epoch]
    total = sum(part.epoch for part in parts)
    # Grain rounds weights to whole numbers, and repeats one fixed pattern of that many items.
    return Stream(grain.MapDataset.mix([part.items for part in parts], [part.epoch / total for part in parts]), total)


@dataclasses.dataclass(frozen=True)
class Streams:
    data: Prepared
    chat: Chat
    shape: UnitShape
    experts: int
    seed: int
    directory: Directory | None = None
    """Only the default recipe has one."""

    @functools.cached_property
    def pieces(self) -> Pieces:
        assert self.directory is not None
        return Pieces(self.data.units, self.chat, self.directory)

    def reciting(self) -> list[Stream]:
        """The pieces of each expert that has any."""
        assert self.directory is not None
        experts = self.directory.experts[self.directory.owners]
        numbers = (self._shuffled(np.flatnonzero(experts == expert), 7) for expert in np.unique(experts))
        return [Stream(some.items.map(self.pieces.__getitem__), some.epoch) for some in numbers]

    def route(self, unit: int) -> int:
        """The Knowledge Expert that holds a unit, in the paper's recipe."""
        return self._document_route(int(self.data.document_of[unit]))

    def _document_route(self, document: int) -> int:
        return 1 + document % self.experts

    def _shuffled(self, source: Sequence | np.ndarray, salt: int, passes: float = 1.0) -> Stream:
        return Stream(shuffled(source, 64 * self.seed + salt), passes * len(source))

    def memorising(self, views: Views, *, every_view: bool, by_length: bool, documents: bool, room: int) -> Stream:
        """CPT's examples. Without `every_view`, a view of weight 0.3 is seen in 0.3 of the epochs, at full weight.

        That has the same expected gradient, for less than half of the tokens. With `by_length`, an example's weight
        grows with its tokens.
        """

        def unit(index: int, rng: np.random.Generator) -> tuple[list[int], int]:
            return self.chat.encode(markup.retrieval_block(self.data.units[index])), self.route(index)

        def document(index: int, rng: np.random.Generator) -> tuple[list[int], int]:
            found = self.data.documents[index]
            tokens = self.chat.encode(f"{found.title}\n{found.text}".strip())
            start = rng.integers(max(1, len(tokens) - room + 1))  # A long document shows a new window each time.
            return tokens[start : start + room], self._document_route(index)

        def view(text: tuple[list[int], int], alpha: float, scale: float) -> Example:
            tokens, route = text
            return examples.dca_view(tokens, alpha, scale * (len(tokens) if by_length else 1), route)

        sources = [(unit, len(self.data.units))] + ([(document, len(self.data.documents))] if documents else [])
        parts: list[Stream] = []
        for alpha, weight in views:
            passes, scale = (1.0, weight) if every_view else (weight, 1.0)
            for read, count in sources:
                indices = self._shuffled(range(count), 8 + len(parts), passes)
                items = indices.items.random_map(read).map(functools.partial(view, alpha=alpha, scale=scale))
                parts.append(Stream(items, indices.epoch))
        return mix(*parts)

    def units(self) -> Stream:
        return self._shuffled(self.data.units, 6)

    def unit_views(self, views: Views) -> list[Example]:
        """Every view of every unit, once."""
        blocks = [self.chat.encode(markup.retrieval_block(unit)) for unit in self.data.units]
        return [examples.dca_view(block, alpha, 1.0, 1) for alpha, _ in views for block in blocks]

    def _probes(self, units: np.ndarray, salt: int, each: float) -> Stream:
        indices = self._shuffled(units, salt, each)
        return Stream(
            indices.items.random_map(lambda i, rng: make_probe(self.data.units[i], int(i), rng)), indices.epoch
        )

    def questions(self, probes_per_unit: float = 0) -> Stream:
        """Triples: every training question, a probe for each unit that has none, and this many more for every unit."""
        more = self._probes(self.data.searchable, 5, probes_per_unit)
        return mix(self.written_questions(), self._probes(self.data.uncovered, 1, 1), more)

    def course(self, most: int | None = None) -> Course:
        """Lessons in reading, from up to so many of the training questions."""
        data = self.data
        numbers = np.random.default_rng(self.seed).permutation(len(data.train) + len(data.lessons))[:most]
        asked = (
            data.train[i] if i < len(data.train) else data.lessons[i - len(data.train)]
            for i in sorted(numbers.tolist())
        )
        return Course(data.units, [one.lesson if isinstance(one, Triple) else one for one in asked])

    def written_questions(self) -> Stream:
        """The user's, or a teacher's."""
        return self._shuffled(self.data.train, 0)

    def searching(
        self, general: Sequence[Instruction], *, probes_per_unit: float, question_openings: float, general_ratio: float
    ) -> Stream:
        """SFT's examples: whole responses, short ones that stop after the unit's opening, and general requests."""
        whole = self.questions()
        parts = [Stream(whole.items.map(self.search_example), whole.epoch)]
        for short in (
            self._probes(self.data.searchable, 2, probes_per_unit),
            self._shuffled(self.data.train, 3, question_openings),
        ):
            parts.append(Stream(short.items.map(lambda triple: self.search_example(triple, short=True)), short.epoch))
        requests = self._shuffled(general, 4).items.map(lambda request: examples.general_example(self.chat, request))
        return mix(*parts, Stream(requests, general_ratio * sum(part.epoch for part in parts)))

    def search_example(self, triple: Triple, short: bool = False) -> Example:
        opening = self.shape.opening_tokens if short else None
        return examples.search_example(
            self.chat, triple, self.data.units[triple.unit], self.route(triple.unit), opening
        )


def held_out_probes(data: Prepared, units: np.ndarray, count: int, seed: int, use: Use) -> list[Triple]:
    """Probes that training never sees, spread evenly over these units."""
    rng = np.random.default_rng(seed)
    return [make_probe(data.units[index], int(index), rng, use) for index in np.resize(rng.permutation(units), count)]
