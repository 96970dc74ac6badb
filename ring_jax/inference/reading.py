"""Plain generation by the Basic Expert, which is the base model: reading a passage, or answering a general request."""

from collections.abc import Callable, Sequence

from ring_jax.corpus.records import Unit
from ring_jax.data.chat import Chat
from ring_jax.inference.sampler import generate
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing

ShowTexts = Callable[[list[str]], None]


def reading_prompt(question: str, unit: Unit) -> str:
    return f"{unit.title}\n{unit.content}\n\nAnswer from the passage above. {question}"


def respond(
    model: Decoder,
    chat: Chat,
    requests: Sequence[str],
    max_tokens: int,
    watch: ShowTexts | None = None,
) -> list[tuple[str, bool]]:
    """The base model's greedy response to each request, as one batch, and whether it came to its end."""

    def texts(outputs: list[list[int]]) -> list[str]:
        return [chat.decode(tokens).strip() for tokens in outputs]

    def show(outputs: list[list[int]]) -> None:  # Returns nothing, since the sampler would stop at a true value.
        if watch:
            watch(texts(outputs))

    outputs = generate(
        model,
        [chat.prompt(request) for request in requests],
        max_tokens,
        chat.stop_ids,
        routing=Routing.BASIC,
        watch=show if watch else None,
    )
    return [(text, tokens[-1] in chat.stop_ids) for text, tokens in zip(texts(outputs), outputs, strict=True)]
