"""A picture of which expert each token used."""

import dataclasses
import html

import jax
import numpy as np
from jaxtyping import Array, Int

from ring_jax.corpus.markup import LEAD_IN, TAG_TOKENS
from ring_jax.hosts import to_numpy
from ring_jax.inference.answering import Search
from ring_jax.inference.prefill import bucket, padded_rows
from ring_jax.inference.recall import Memory
from ring_jax.inference.sampler import generate
from ring_jax.model.decoder import Decoder, causal
from ring_jax.model.experts import ANY_KNOWLEDGE, BASIC, NO_ROUTE
from ring_jax.sharding import put_rows

_BASIC_COLOUR = "#d5d9de"
_KNOWLEDGE_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


@dataclasses.dataclass(frozen=True, eq=False)
class RoutingPicture:
    tokens: list[str]
    """The question's and then the response's. The chat template's markers are empty."""
    layers: range
    experts: Int[np.ndarray, "layer token"]
    """0 is the Basic Expert, and Knowledge Experts count from 1."""

    def _repr_html_(self) -> str:
        def cell(expert: int, size: str) -> str:
            colour = _BASIC_COLOUR if expert == BASIC else _KNOWLEDGE_COLOURS[(expert - 1) % len(_KNOWLEDGE_COLOURS)]
            return f'<span style="{size};background:{colour}"></span>'

        band = f"display:block;height:{max(1, 30 // len(self.layers))}px"
        columns = "".join(
            '<span style="display:inline-block;min-width:4px;margin:0 1px 8px 0;white-space:pre">'
            + "".join(cell(expert, band) for expert in experts[::-1])
            + f"{html.escape(token.replace(chr(10), ' ')) or ' '}</span>"
            for token, experts in zip(self.tokens, self.experts.T, strict=True)
        )
        key = " ".join(
            cell(expert, "display:inline-block;width:1em;height:1em")
            + (" Basic Expert" if expert == BASIC else f" Knowledge Expert {expert}")
            for expert in np.unique(self.experts)
        )
        caption = f"Above each token, layers {self.layers[-1]} (top) to {self.layers[0]}."
        return f'<div style="font:13px monospace"><p>{key}<br>{caption}</p>{columns}</div>'


@jax.jit
def _choices(model: Decoder, tokens: Array, route: Array) -> Array:
    return model(tokens, *causal(tokens), route=route)[1].choice[:, 0]


def trace_routing(memory: Memory, question: str, search: Search) -> RoutingPicture:
    model, chat, mesh = memory.model, memory.chat, memory.model.execution.mesh
    prompt, hold = chat.prompt(question), chat.encode(LEAD_IN) if search.hold_route else []
    limit = memory.shape.longest_block + search.max_answer_tokens + TAG_TOKENS
    [response] = generate(model, [prompt], limit, chat.stop_ids, hold_after=hold)
    ids = prompt + response
    tokens = np.zeros((padded_rows(1, mesh), bucket(len(ids))), np.int32)
    tokens[0, : len(ids)] = ids
    route = np.full_like(tokens, NO_ROUTE)
    if hold and response[: len(hold)] == hold:
        route[0, len(prompt) + len(hold) - 1 :] = ANY_KNOWLEDGE
    shown = slice(len(chat.opening), len(ids))
    choices = to_numpy(_choices(model, put_rows(tokens, mesh), put_rows(route, mesh)))
    return RoutingPicture(
        [chat.decode([one]) for one in ids[shown]], model.experts.layers(model.arch), choices[:, shown]
    )
