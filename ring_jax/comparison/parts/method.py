"""What every method is: a way to find passages, and a reader."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

from etils import epath

from ring_jax.answering.records import Answer, Watch, checked_prompt
from ring_jax.comparison.parts.indexes import Hits, Index
from ring_jax.comparison.parts.readers import Reader
from ring_jax.comparison.parts.retrieval import Retriever
from ring_jax.data.chat import Chat
from ring_jax.errors import require


@dataclasses.dataclass(frozen=True, repr=False)
class Method:
    chat: Chat
    reader: Reader
    finder: Callable[[Sequence[str]], list[Hits]] | None = None
    training_seconds: float | None = 0.0
    """With augmenting and indexing. None where it is not known."""
    stored_bytes: int = 0
    """What it needs beside the base model."""

    def find(self, questions: Sequence[str]) -> list[Hits]:
        require(not isinstance(questions, str), "Give the questions as a list, or use `ask` for one.")
        for question in questions:
            checked_prompt(self.chat, question)
        return self.finder(questions) if self.finder and questions else [[] for _ in questions]

    def ask(self, question: str, *, watch: Watch | None = None) -> Answer:
        """Always does all the work. `ask_all` uses again what any method of these rivals has read already."""
        return self.reader.read([question], self.find([question]), watch or (lambda _: None))[0]

    def ask_all(self, questions: Sequence[str]) -> list[Answer]:
        return self.reader.read(questions, found) if (found := self.find(questions)) else []

    @property
    def index(self) -> epath.Path:
        """The folder that its index is saved in."""
        return epath.Path(self._retriever.index.folder)

    def with_index(self, folder: epath.PathLike) -> Self:
        """The same method over another saved index of the same kind. Nothing that it has learned is trained again."""
        return dataclasses.replace(self, finder=dataclasses.replace(self._retriever, index=Index(folder)))

    @property
    def _retriever(self) -> Retriever:
        require(isinstance(self.finder, Retriever), "This method has no index.")
        assert isinstance(self.finder, Retriever)
        return self.finder
