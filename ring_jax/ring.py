"""`Ring`: a base model and its memories, ready to be asked."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ring_jax import recipes
from ring_jax.answering.library import Library
from ring_jax.answering.memory import Memory
from ring_jax.answering.records import MAX_QUESTION_TOKENS, Answer, Passage, Query, Watch, checked_prompt
from ring_jax.answering.routing_picture import RoutingPicture
from ring_jax.asking import answer_all, passages
from ring_jax.console import doing
from ring_jax.decode import likelihood
from ring_jax.decode.prefill import chunked
from ring_jax.errors import require
from ring_jax.recipes.protocol import Recipe
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import Manifest
from ring_jax.settings import Settings
from ring_jax.settings.answering import Search
from ring_jax.settings.ownership import require_own

_FEW = 8
"""A CPU gains nothing from more questions at once, and its count of them would stand still."""


@dataclasses.dataclass(frozen=True, repr=False)
class Ring:
    """A trained model. It needs no stored text and no second model: its experts recite what it answers from."""

    folder: RunFolder
    manifest: Manifest
    """As it was when the run was opened."""
    stage: str
    settings: Settings
    memories: tuple[Memory, ...]
    """One for each set of experts that was trained together, the oldest first."""
    expert_names: tuple[str, ...]
    """The corpora in each Knowledge Expert."""

    @property
    def recipe(self) -> Recipe:
        return recipes.recipe_of(self.settings)

    @functools.cached_property
    def library(self) -> Library:
        """The memories as one."""
        return Library(self.memories)

    def ask(
        self,
        question: str,
        *,
        history: Iterable[Answer | Mapping[str, str]] = (),
        watch: Watch | None = None,
        **search: Any,
    ) -> Answer:
        """Other keywords change `Search` settings, such as `threshold=0`.

        Args:
            history: the conversation so far, as earlier answers or as messages with a `role` and a `content`.
            watch: is shown the answer as it grows.
        """
        query = Query.of(question, history)
        require(
            sum(self.library.chat.measure([turn.content for turn in query.history if turn.role == "system"]))
            <= MAX_QUESTION_TOKENS,
            f"The system message is over the limit of {MAX_QUESTION_TOKENS} tokens. Shorten it.",
        )
        return answer_all(self.recipe, self.library, [query], self.searching(search), watch)[0]

    def ask_all(self, questions: Sequence[str], **search: Any) -> list[Answer]:
        """Answers in input order. Much quicker than asking one at a time."""
        require(not isinstance(questions, str), "Give the questions as a list, or use `ask` for one.")
        return self.answer([*map(Query.of, questions)], **search)

    def answer(self, queries: Sequence[Query], **search: Any) -> list[Answer]:
        """The same for questions that each have their own history."""
        settings, answers = self.searching(search), list[Answer]()
        for query in queries:
            checked_prompt(self.library.chat, query.question)
        in_bulk = self.library.base.backend.pads_cheaply or self.recipe.HAS_SINGLE_PASS
        with doing("answering", len(queries), "questions") as work:
            for some in chunked(queries, self.library.batch if in_bulk else _FEW):
                answers += answer_all(self.recipe, self.library, some, settings)
                work.done = len(answers)
        return answers

    def search(self, question: str, top: int = 4, **search: Any) -> list[Passage]:
        """The recalled passages alone, the best first. A question that matches no unit may get fewer than `top`."""
        return self.search_all([question], top, **search)[0]

    def search_all(self, questions: Sequence[str], top: int = 4, **search: Any) -> list[list[Passage]]:
        require(not isinstance(questions, str), "Give the questions as a list, or use `search` for one.")
        return passages(self.recipe, self.library, [*map(Query.of, questions)], self.searching(search), top)

    def logits(self, token_ids: Sequence[int]) -> np.ndarray:
        """[length, vocabulary] for a flat list of token ids, as the routers route them. The default recipe
        has none, so there they are the base model's."""
        ids, vocab = np.asarray(token_ids), self.library.base.arch.vocab
        require(
            ids.ndim == 1 and ids.size and ids.dtype.kind in "iu" and ids.min() >= 0 and ids.max() < vocab,
            f"logits takes a flat list of one or more token ids, each from 0 to {vocab - 1}.",
        )
        return likelihood.logits(self.library.model, ids.tolist())

    def routing(self, question: str) -> RoutingPicture:
        """Which expert each token of a single pass used, in each layer. A notebook draws it."""
        require(question.strip(), "The question is empty.")
        changes: dict[str, Any] = {"single_pass": True} if self.recipe.HAS_SINGLE_PASS else {}
        return self.recipe.explain(
            self.library, self.ask(question, **changes), self.searching(changes), self.expert_names
        )

    def explain(self, answer: Answer) -> RoutingPicture:
        """The same for an answer that `ask` gave under the run's own `Search` settings."""
        return self.recipe.explain(self.library, answer, self.settings.search, self.expert_names)

    def searching(self, changes: Mapping[str, Any]) -> Search:
        """The run's `Search` settings, with these changes."""
        require_own(settings := self.settings.updated({"search": changes}), ["search"])
        return self.recipe.resolved(settings).search

    def __repr__(self) -> str:
        return f"Ring({str(self.folder.root)!r}, stage={self.stage!r})"
