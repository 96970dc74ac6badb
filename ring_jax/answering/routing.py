"""Which expert each token used."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array

from ring_jax.answering.library import Library
from ring_jax.answering.memory import Memory
from ring_jax.answering.records import Answer
from ring_jax.answering.routing_picture import RoutingPicture
from ring_jax.corpus.records import Unit
from ring_jax.corpus.text import markup
from ring_jax.data.directory import unit_tokens
from ring_jax.data.examples import content_start
from ring_jax.decode.prefill import lone_row
from ring_jax.decode.sampler import Rules, generate
from ring_jax.model.decoder import Decoder, causal
from ring_jax.model.experts import ANY_KNOWLEDGE, BASIC, NO_ROUTE
from ring_jax.parallel.hosts import to_numpy
from ring_jax.parallel.sharding import put_rows
from ring_jax.settings.answering import Search


@jax.jit
def _choices(model: Decoder, tokens: Array, route: Array) -> Array:
    return model(tokens, *causal(tokens), route=route)[1].choice[:, 0]


def _routed(model: Decoder, ids: Sequence[int], experts_before: int, held_from: int | None = None) -> np.ndarray:
    mesh = model.execution.mesh
    tokens = lone_row(ids, mesh)
    route = np.full_like(tokens, NO_ROUTE)
    route[0, len(ids) if held_from is None else held_from :] = ANY_KNOWLEDGE
    choices = to_numpy(_choices(model, put_rows(tokens, mesh), put_rows(route, mesh)))[:, : len(ids)]
    return np.where(choices == BASIC, BASIC, experts_before + choices)


def _picture(memory: Memory, ids: Sequence[int], choices: np.ndarray, names: Sequence[str]) -> RoutingPicture:
    start, layers = len(memory.chat.opening), memory.model.experts.layers(memory.model.arch)
    return RoutingPicture(memory.chat.pieces(ids[start:]), layers, choices[:, start:], tuple(names))


def trace_single_pass(memory: Library, answer: Answer, search: Search, names: Sequence[str]) -> RoutingPicture:
    (one, before), chat = memory.memory_of(answer.expert), memory.chat
    prompt, hold = chat.prompt(answer.question), chat.encode(markup.LEAD_IN) if search.hold_route else []
    limit = one.shape.longest_response(search.max_answer_tokens)
    [response] = generate(one.model, [prompt], limit, Rules.of(chat.stop_ids, hold_after=hold))
    held_from = len(prompt) + len(hold) - 1 if hold and response[: len(hold)] == hold else None
    return _picture(one, prompt + response, _routed(one.model, prompt + response, before, held_from), names)


def trace_beam_search(library: Library, answer: Answer, names: Sequence[str]) -> RoutingPicture:
    """Routers choose up to the end of the unit's opening. One expert recites the rest, and the Basic Expert reads."""
    (one, before), chat = library.memory_of(answer.expert), library.chat
    ids = chat.prompt(answer.question)
    choices = np.full((len(one.model.experts.layers(one.model.arch)), len(ids)), BASIC)
    if answer.evidence:
        block = chat.encode(markup.retrieval_block(Unit(answer.evidence.title, answer.evidence.content)))
        ids += chat.encode(markup.LEAD_IN)
        searched = _routed(one.model, ids + block[: content_start(chat, block) + one.shape.opening_tokens], before)
        ids += block
        choices = np.full((len(choices), len(ids)), answer.expert)
        choices[:, : searched.shape[1]] = searched
    read = chat.encode(f" {answer.answer}")
    return _picture(one, ids + read, np.pad(choices, ((0, 0), (0, len(read))), constant_values=BASIC), names)


def trace_recital(library: Library, answer: Answer, search: Search, names: Sequence[str]) -> RoutingPicture:
    """In the default recipe no router takes part: one expert recites all of the unit."""
    (one, _), chat, evidence = library.memory_of(answer.expert), library.chat, answer.evidence
    asked, read = chat.prompt(answer.question), chat.encode(f" {answer.answer}")
    recited = unit_tokens(chat, Unit(evidence.title, evidence.content)) if evidence else []
    choices = np.repeat([BASIC, answer.expert, BASIC], [len(asked), len(recited), len(read)])
    return _picture(
        one, asked + recited + read, np.tile(choices, (len(one.model.experts.layers(one.model.arch)), 1)), names
    )
