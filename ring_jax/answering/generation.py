"""Plain generation by the Basic Expert, which is the base model: reading a passage, or answering a general request."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from ring_jax.answering.paper.choice import general
from ring_jax.answering.records import MAX_QUESTION_TOKENS, Answer
from ring_jax.corpus.records import Unit
from ring_jax.corpus.text.overlap import key_sentence
from ring_jax.data.chat import Chat, History
from ring_jax.decode.sampler import Rules, generate
from ring_jax.decode.stops import Endings
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.settings.answering import Search

ShowTexts = Callable[[list[str]], None]

_ORDER = "Answer from the passage above."


def reading_prompt(question: str, unit: Unit) -> str:
    return f"{unit.title}\n{unit.content}\n\n{_ORDER} {question}"


def without_prompt(response: str) -> str:
    """A small model may repeat its order, or run on into it."""
    before, _, after = response.partition(_ORDER.rstrip("."))
    return before.strip() or after.lstrip(".: \n")


def filled(answer: Answer, response: str) -> Answer:
    text = without_prompt(response) if answer.evidence else general(response)
    return dataclasses.replace(answer, answer=text, well_formed=answer.well_formed and bool(text))


@dataclasses.dataclass(frozen=True)
class Request:
    question: str
    passage: Unit | None = None
    copy_bonus: float = 0.0
    history: History = ()

    @classmethod
    def of(cls, answer: Answer, search: Search, history: History = ()) -> Self:
        """A passage is read for the question alone. Any other request gets its conversation."""
        if not answer.evidence:
            return cls(answer.question, history=history)
        passage = Unit(answer.evidence.title, answer.evidence.content)
        return cls(answer.question, passage, search.copy_bonus)

    def prompt(self, chat: Chat, room: int = MAX_QUESTION_TOKENS) -> list[int]:
        return chat.conversation(self.history, self.text, room)

    @property
    def text(self) -> str:
        return reading_prompt(self.question, self.passage) if self.passage else self.question

    def bonuses(self, chat: Chat) -> dict[int, float]:
        """A small model drifts from the passage to what it believes, so what the key sentence adds is favoured.

        Only letters are: favouring digits, punctuation or parts of a character would garble what is being copied.
        """
        if not (self.passage and self.copy_bonus):
            return {}
        sentence = key_sentence(self.question, self.passage)
        new = set(chat.encode(f" {sentence}")) - set(chat.encode(f" {self.question}"))
        return {token: self.copy_bonus for token in new if chat.decode([token]).strip().isalpha()}


@functools.lru_cache(maxsize=8)
def _endings(chat: Chat, vocab: int) -> Endings | None:
    texts = chat.template.stop_texts
    return Endings.of(chat.spellings(vocab), dict.fromkeys(texts, 0)) if texts else None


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
            watch([chat.reply(tokens, finished=False) for tokens in outputs])

    return generate(
        model,
        [request.prompt(chat) for request in requests],
        max_tokens,
        Rules.of(chat.stop_ids, routing=Routing.BASIC, mixture=mixture, endings=_endings(chat, model.arch.vocab)),
        bonuses=[request.bonuses(chat) for request in requests],
        watch=show if watch else None,
    )


def respond(
    model: Decoder, chat: Chat, requests: Sequence[Request], max_tokens: int, watch: ShowTexts | None = None
) -> list[tuple[str, bool]]:
    """The same as text, and whether each response came to its end."""
    outputs = write(model, chat, requests, max_tokens, watch)
    return [(chat.reply(tokens), chat.has_ended(tokens)) for tokens in outputs]
