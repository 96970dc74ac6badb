"""Training examples as arrays of tokens: DCA views for CPT, and prompts with responses for SFT and RL.

An example leaves out the chat template's opening. A packed row holds that once, for all its examples.
"""

from collections.abc import Sequence

import numpy as np

from ring_jax.corpus.records import Instruction, Triple, Unit
from ring_jax.corpus.text import markup
from ring_jax.data.chat import Chat
from ring_jax.model.experts import BASIC

Example = dict[str, np.ndarray]
"""`tokens`, `targets`, `weights` (of each target in the loss), `is_context` and `route`, all of one length."""


def _example(tokens: Sequence[int], route: int) -> Example:
    ids = np.array([*tokens, 0], np.int32)
    return {
        "tokens": ids[:-1],
        "targets": ids[1:],
        "weights": np.zeros(len(tokens), np.float32),
        "is_context": np.zeros(len(tokens), np.int32),
        "route": np.full(len(tokens), route, np.int32),
    }


def dca_view(tokens: Sequence[int], alpha: float, weight: float, route: int) -> Example:
    """The first `alpha` of the tokens are the target block, and the rest its context.

    The block's weights sum to `weight`. Its last position would predict a token that it can see, so it has none.
    """
    example = _example(tokens, route)
    split = int(alpha * len(tokens))
    example["is_context"][split:] = 1
    if split > 1:
        example["weights"][: split - 1] = weight / (split - 1)
    return example


def exchange(chat: Chat, prompt: Sequence[int], response: Sequence[int], route: int) -> Example:
    """Loss on the response alone. The mask comes from lengths, so no token id is special."""
    prompt = prompt[len(chat.opening) :]
    example = _example([*prompt, *response], route)
    example["weights"][len(prompt) - 1 :] = 1
    return {name: array[:-1] for name, array in example.items()}


def search_example(chat: Chat, triple: Triple, unit: Unit, route: int, opening_tokens: int | None = None) -> Example:
    """A question with its whole response or, given `opening_tokens`, with only the opening of its unit."""
    block = chat.encode(markup.retrieval_block(unit))
    if opening_tokens is None:
        block += [*chat.encode(markup.answer_block(triple.answer)), chat.stop_ids[0]]
    else:
        block = block[: content_start(chat, block) + opening_tokens]
    return exchange(chat, chat.prompt(triple.question), chat.encode(markup.LEAD_IN) + block, route)


def general_example(chat: Chat, instruction: Instruction) -> Example:
    response = chat.encode(instruction.response or "") + list(chat.stop_ids[: instruction.complete])
    return exchange(chat, chat.prompt(instruction.prompt), response, BASIC)


def stress_decision(example: Example, weight: float) -> Example:
    """Weights the response's first token, which alone says whether a search follows."""
    weights = example["weights"].copy()
    weights[weights.argmax()] = weight
    return example | {"weights": weights}


def route_question(example: Example, route: int) -> Example:
    """Labels the tokens before the one that decides whether to search."""
    routes = example["route"].copy()
    routes[: example["weights"].argmax()] = route
    return example | {"route": routes}


def hold_route(example: Example, after: int, route: int) -> Example:
    """Gives a route to all but the first `after` tokens of the response."""
    routes = example["route"].copy()
    routes[example["weights"].argmax() + after :] = route
    return example | {"route": routes}


def content_only(chat: Chat, block: Example) -> Example:
    """Loss on a retrieval block's content alone. Its tags and title repeat, and are learned long before the rest."""
    start = content_start(chat, block["tokens"].tolist())
    stop = max(len(block["tokens"]) - len(chat.encode(f" {markup.RETRIEVAL_END}")), start + 1)
    predicted = np.arange(len(block["tokens"])) + 1
    return block | {"weights": block["weights"] * ((start <= predicted) & (predicted < stop))}


def content_start(chat: Chat, block: Sequence[int], at_least: int = 0) -> int:
    """How many tokens of a retrieval block come before its content; all of them, if it has none yet."""
    return next((n for n in range(at_least, len(block)) if markup.CONTENT_START in chat.decode(block[:n])), len(block))
