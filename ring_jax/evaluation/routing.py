"""Which expert each token used."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array

from ring_jax.corpus import markup
from ring_jax.corpus.records import Unit
from ring_jax.data.examples import content_start
from ring_jax.evaluation.picture import RoutingPicture
from ring_jax.hosts import to_numpy
from ring_jax.inference.answering import Answer, Search
from ring_jax.inference.library import Library
from ring_jax.inference.prefill import bucket, padded_rows
from ring_jax.inference.recall import Memory
from ring_jax.inference.sampler import generate
from ring_jax.model.decoder import Decoder, causal
from ring_jax.model.experts import ANY_KNOWLEDGE, BASIC, NO_ROUTE
from ring_jax.sharding import put_rows


@jax.jit
def _choices(model: Decoder, tokens: Array, route: Array) -> Array:
    return model(tokens, *causal(tokens), route=route)[1].choice[:, 0]


def _routed(model: Decoder, ids: Sequence[int], held_from: int | None = None) -> np.ndarray:
    mesh = model.execution.mesh
    tokens = np.zeros((padded_rows(1, mesh), bucket(len(ids))), np.int32)
    tokens[0, : len(ids)] = ids
    route = np.full_like(tokens, NO_ROUTE)
    route[0, len(ids) if held_from is None else held_from :] = ANY_KNOWLEDGE
    return to_numpy(_choices(model, put_rows(tokens, mesh), put_rows(route, mesh)))[:, : len(ids)]


def _picture(memory: Memory, ids: Sequence[int], choices: np.ndarray, names: Sequence[str]) -> RoutingPicture:
    start, layers = len(memory.chat.opening), memory.model.experts.layers(memory.model.arch)
    return RoutingPicture(memory.chat.pieces(ids[start:]), layers, choices[:, start:], tuple(names))


def _memories(memory: Memory | Library) -> list[tuple[Memory, int]]:
    if isinstance(memory, Library):
        return [*zip(memory.memories, memory.experts_before, strict=True)]
    return [(memory, 0)]


def trace_single_pass(memory: Memory | Library, question: str, search: Search, names: Sequence[str]) -> RoutingPicture:
    chat = memory.chat
    prompt, hold = chat.prompt(question), chat.encode(markup.LEAD_IN) if search.hold_route else []
    limit = memory.shape.longest_response(search.max_answer_tokens)
    [response] = generate(memory.model, [prompt], limit, chat.stop_ids, hold_after=hold)
    held_from = len(prompt) + len(hold) - 1 if hold and response[: len(hold)] == hold else None
    choices = _routed(memory.model, prompt + response, held_from)
    return _picture(_memories(memory)[0][0], prompt + response, choices, names)


def trace_wide_search(memory: Memory | Library, answer: Answer, names: Sequence[str]) -> RoutingPicture:
    """Routers choose up to the end of the unit's opening. One expert recites the rest, and the Basic Expert reads."""
    chat = memory.chat
    one, before = [(one, before) for one, before in _memories(memory) if before < max(answer.expert, 1)][-1]
    ids, layers = chat.prompt(answer.question), len(one.model.experts.layers(one.model.arch))
    choices = np.full((layers, len(ids)), BASIC)
    if answer.evidence:
        block = chat.encode(markup.retrieval_block(Unit(answer.evidence.title, answer.evidence.content)))
        ids += chat.encode(markup.LEAD_IN)
        searched = _routed(one.model, ids + block[: content_start(chat, block) + one.shape.opening_tokens])
        ids += block
        choices = np.full((layers, len(ids)), answer.expert)
        choices[:, : searched.shape[1]] = np.where(searched == BASIC, BASIC, before + searched)
    read = chat.encode(f" {answer.answer}")
    return _picture(one, ids + read, np.pad(choices, ((0, 0), (0, len(read))), constant_values=BASIC), names)
