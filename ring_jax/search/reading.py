"""Plain generation by the Basic Expert, which is the base model: reading a passage, or answering a general request."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from ring_jax.corpus.records import Unit
from ring_jax.corpus.text.overlap import key_sentence
from ring_jax.data.chat import Chat
from ring_jax.decode.sampler import Rules, generate
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing

ShowTexts = Callable[[list[str]], None]

_ORDER = "Answer from the passage above."


def reading_prompt(question: str, unit: Unit) -> str:
    return f"{unit.title}\n{unit.content}\n\n{_ORDER} {question}"


def without_prompt(response: str) -> str:
    """A small model may repeat its order, or run on into it."""
    before, _, after = response.partition(_ORDER.rstrip("."))
    return before.strip() or after.lstrip(".: \n")


@dataclasses.dataclass(frozen=True)
class Request:
    question: str
    passage: Unit | None = None
    copy_bonus: float = 0.0
    whole_words: bool = True

    @property
    def text(self) -> str:
        return reading_prompt(self.question, self.passage) if self.passage else self.question

    def bonuses(self, chat: Chat) -> dict[int, float]:
        """A small model drifts from the passage to what it believes, so what the key sentence adds is favoured.

        Only letters are: favouring digits, punctuation or parts of a character would garble what is being copied.
        """
        if not (self.passage and self.copy_bonus):
            return {}
        sentence = key_sentence(self.question, self.passage, self.whole_words)
        new = set(chat.encode(f" {sentence}")) - set(chat.encode(f" {self.question}"))
        return {token: self.copy_bonus for token in new if chat.decode([token]).strip().isalpha()}


def write(
    model: Decoder,
    chat: Chat,
    requests: Sequence[Request],
    max_tokens: int,
    watch: ShowTexts | None = None,
    mixture: np.ndarray | None = None,
) -> list[list[int]]:
    """The tokens of the base model's greedy response to each request, as one batch. `mixture` is the sampler's."""

    def show(outputs: list[list[int]]) -> None:
        if watch:
            watch([chat.decode(tokens).strip() for tokens in outputs])

    return generate(
        model,
        [chat.prompt(request.text) for request in requests],
        max_tokens,
        Rules.of(chat.stop_ids, routing=Routing.BASIC, mixture=mixture),
        bonuses=[request.bonuses(chat) for request in requests],
        watch=show if watch else None,
    )


def respond(
    model: Decoder, chat: Chat, requests: Sequence[Request], max_tokens: int, watch: ShowTexts | None = None
) -> list[tuple[str, bool]]:
    """The same as text, and whether each response came to its end."""
    outputs = write(model, chat, requests, max_tokens, watch)
    return [(chat.decode(tokens).strip(), tokens[-1] in chat.stop_ids) for tokens in outputs]
