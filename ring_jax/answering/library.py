"""A run's memories, with the finder and the reader that they share."""

import functools
from collections.abc import Sequence

from ring_jax.answering.addresses import ByAddress
from ring_jax.answering.generation import Request, ShowTexts, respond
from ring_jax.answering.memory import Memories
from ring_jax.answering.readers import Reader, reader_of
from ring_jax.answering.records import Finder
from ring_jax.console import counted
from ring_jax.decode.prefill import chunked


class Library(Memories):
    @functools.cached_property
    def finder(self) -> Finder:
        return ByAddress(self)

    @functools.cached_property
    def reader(self) -> Reader:
        """The oldest memory's, so that adding a corpus does not change how the others are read."""
        first = self.memories[0]
        return reader_of(self.base, self.chat, first.adapter, first.primer.calibration if first.primer else (0, 0))

    @property
    def says_yes_or_no(self) -> bool:
        return bool((primer := self.memories[0].primer) and primer.says_yes_or_no)

    def respond(self, requests: Sequence[Request], max_tokens: int, watch: ShowTexts | None = None) -> list[str]:
        """The Basic Expert's responses, which are the base model's. Requests of like length share a batch."""
        responses: dict[Request, tuple[str, bool]] = {}
        batches = chunked(sorted(dict.fromkeys(requests), key=lambda request: len(request.text)), self.batch)
        for some in counted(batches, "writing responses", "batches"):
            responses.update(zip(some, respond(self.base, self.chat, some, max_tokens, watch), strict=True))
        return [responses[request][0] for request in requests]
