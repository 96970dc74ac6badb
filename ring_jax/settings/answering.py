"""The settings of answering."""

import dataclasses
import math

from ring_jax.errors import require


@dataclasses.dataclass(frozen=True)
class Search:
    """How a run answers. These settings can change at any time, with no training."""

    single_pass: bool = False
    """The paper's way: one greedy response that recalls and answers."""
    hold_route: bool = True
    """Once a single pass has written the lead-in, it stays with the Knowledge Experts, whatever the routers say."""
    width: int | None = None
    """The most candidates that are recited. Left alone, it is 4, and 16 in the paper's recipe."""
    margin: float = 3.0
    """A unit that the finder scores this far below its best is not recited."""
    hops: int = 2
    """The most searches for one question. Each after the first starts from what has been recalled."""
    threshold: float = 0.2
    """How sure the model must be that a passage answers a request. At 0 it always uses the best one."""
    quote: bool = True
    """The run's answer adapter, if it has one, writes the answer. False has the base model write it."""
    coverage: float = 0.3
    """A short answer is given as its whole sentence if the model gives its words less than this probability."""
    decline: bool = True
    """Answers from the documents or not at all. False lets the base model reply to a request that matches nothing."""
    unverified: bool = False
    """Lets an answer rest on a recital that matches no unit, as the paper does."""
    min_relevance: float = 0.4
    """In the paper's recipe, a passage is declined unless it holds this share of the question's words."""
    drop_unrelated: bool = True
    """Leaves out units that share no word with the question and, in a run with keys, no meaning."""
    later_wins: float = 0.8
    """A later corpus's passage is preferred if it holds this share of the question's words that the best one holds."""
    copy_bonus: float = 3.0
    """Where the base model writes the answer, what the logits of the passage's key sentence gain."""
    max_answer_tokens: int = 128
    """Of an answer that the base model writes."""
    max_general_tokens: int = 256
    """The limit for a response that needs no search."""

    def __post_init__(self) -> None:
        for name in ("width", "hops", "max_answer_tokens", "max_general_tokens"):
            require(getattr(self, name) is None or getattr(self, name) >= 1, f"Search.{name} must be at least 1.")
        for name in ("copy_bonus", "margin"):
            require(0 <= getattr(self, name) < math.inf, f"Search.{name} must be a number from 0 up.")
        for name in ("threshold", "coverage", "min_relevance", "later_wins"):
            require(0 <= getattr(self, name) <= 1, f"Search.{name} must be between 0 and 1.")

    def most_tokens(self, searched: bool) -> int:
        return self.max_answer_tokens if searched else self.max_general_tokens

    def for_passages(self, top: int) -> "Search":
        """Always searches, and recites at least `top` units."""
        margin = self.margin if top == 1 else 1e9
        return dataclasses.replace(self, threshold=0, width=max(self.width or 0, top), margin=margin)
