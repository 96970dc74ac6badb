"""Wide search: finds several openings for a question, recites each unit to its end, and checks it."""

import dataclasses
import math
import os
from collections.abc import Sequence

import numpy as np

from ring_jax.corpus import markup
from ring_jax.corpus.catalogs import Catalogs
from ring_jax.corpus.records import Unit
from ring_jax.data.chat import Chat
from ring_jax.data.examples import content_start
from ring_jax.data.shape import UnitShape
from ring_jax.decode.beams import Opening, find_openings
from ring_jax.decode.likelihood import log_likelihoods
from ring_jax.decode.prefill import chunked
from ring_jax.decode.sampler import generate
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import NO_ROUTE, Routing
from ring_jax.search.reading import Request, ShowTexts, respond

# A real opening's memory log-probability is about -log(units). One this many nats lower is not worth reciting.
_IMPLAUSIBLE = 5.0


@dataclasses.dataclass(frozen=True)
class Recollection:
    unit: Unit
    source: str | None
    """The unit's document, if its fingerprint is one of the corpus's."""
    log_prob: float
    """Of its opening, given the question."""
    complete: bool
    expert: int = 1
    edition: int = 0
    """The place in time of the corpus that holds it."""


@dataclasses.dataclass(frozen=True)
class Memory:
    model: Decoder
    chat: Chat
    catalog: Catalogs
    shape: UnitShape
    batch: int
    """How many sequences are decoded at once."""

    @property
    def block_start(self) -> list[int]:
        """The tokens that every retrieval block starts with."""
        blocks = [self.chat.encode(markup.retrieval_block(Unit(title, ""))) for title in ("", "a", "(")]
        return list(os.path.commonprefix(blocks))  # noqa: RUF071

    def respond(self, requests: Sequence[Request], max_tokens: int, watch: ShowTexts | None = None) -> list[str]:
        """The Basic Expert's responses, which are the base model's. Requests of like length share a batch."""
        responses: dict[Request, tuple[str, bool]] = {}
        for some in chunked(sorted(dict.fromkeys(requests), key=lambda request: len(request.text)), self.batch):
            responses.update(zip(some, respond(self.model, self.chat, some, max_tokens, watch), strict=True))
        return [responses[request][0] for request in requests]

    def search_probabilities(self, prompts: Sequence[list[int]]) -> np.ndarray:
        """How likely the model is to start a search."""
        start = self.chat.encode(markup.LEAD_IN) + self.block_start
        pairs = [(prompt, start) for prompt in prompts]
        return np.exp(np.concatenate([log_likelihoods(self.model, some) for some in chunked(pairs, self.batch)]))

    def recall(self, prompts: Sequence[list[int]], width: int) -> list[list[Recollection]]:
        """Up to `width` different recollections for each prompt, the likeliest first."""
        floor = -math.log(self.shape.units) - _IMPLAUSIBLE
        openings = [
            [opening for opening in beams if opening.memory_log_prob > floor] or beams[:1]
            for some in chunked(prompts, max(1, 4 * self.batch // width))
            for beams in self._openings(some, width)
        ]
        # Reciting does not depend on the question, so an opening that several questions reach is recited once.
        distinct = list(dict.fromkeys((opening.tokens, opening.expert) for beams in openings for opening in beams))
        texts = dict(zip(distinct, self.recite(distinct), strict=True))
        recalled = []
        for beams in openings:
            units: dict[Unit, Recollection] = {}
            for opening in beams:
                text = texts[opening.tokens, opening.expert]
                if unit := markup.parse(text).evidence:
                    (source, edition), complete = self.catalog.find(unit), markup.RETRIEVAL_END in text
                    found = Recollection(unit, source, opening.search_log_prob, complete, opening.expert, edition)
                    units.setdefault(unit, found)
            recalled.append(list(units.values()))
        return recalled

    def names_a_unit(self, opening: tuple[int, ...]) -> bool:
        long_enough = len(opening) - content_start(self.chat, opening) >= self.shape.opening_tokens
        return long_enough or markup.RETRIEVAL_END in self.chat.decode(opening)

    def _openings(self, prompts: Sequence[list[int]], width: int) -> list[list[Opening]]:
        start, lead_in = self.block_start, self.chat.encode(markup.LEAD_IN)
        return find_openings(
            self.model,
            [prompt + lead_in + start for prompt in prompts],
            self.chat.opening,
            start,
            width=width,
            steps=self.shape.longest_opening - len(start),
            is_complete=self.names_a_unit,
        )

    def recite(self, openings: Sequence[tuple[tuple[int, ...], int]]) -> list[str]:
        """The retrieval block that each opening leads to, in the expert that is given with it."""
        return [text for some in chunked(openings, self.batch) for text in self._recite(some)]

    def _recite(self, openings: Sequence[tuple[tuple[int, ...], int]]) -> list[str]:
        starts = [[*self.block_start, *tokens] for tokens, _ in openings]

        def texts(rests: list[list[int]]) -> list[str]:
            return [self.chat.decode(start + rest) for start, rest in zip(starts, rests, strict=True)]

        rests = generate(
            self.model,
            [self.chat.opening + start for start in starts],
            self.shape.longest_block,
            self.chat.stop_ids,
            routing=Routing.RECITE,
            routes=[[NO_ROUTE] * len(self.chat.opening) + [expert] for _, expert in openings],
            watch=lambda rests: all(markup.RETRIEVAL_END in text for text in texts(rests)),
        )
        return texts(rests)
