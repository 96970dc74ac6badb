"""Teaches a base model to make queries, by distilling an embedder on lessons and on scraps of their passages."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from etils import epath

from ring_jax.console import doing, say
from ring_jax.corpus.records import Unit
from ring_jax.data import searches
from ring_jax.data.chat import Chat
from ring_jax.data.lessons import Course
from ring_jax.data.searches import Sought
from ring_jax.decode.prefill import chunked
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.model.query_encoder import QueryEncoder, quantised
from ring_jax.model.weights import named
from ring_jax.run.checkpoints import Held
from ring_jax.run.folder import RunFolder
from ring_jax.settings import Settings
from ring_jax.training.embedder import Encoder
from ring_jax.training.optimizer import make_optimizer
from ring_jax.training.resuming import StageRunner
from ring_jax.training.searching import SearchBatches, search_loss
from ring_jax.training.step import Objective, Stage

_QUERIES, _PASSES, _RATE = 64, 2, 1.5e-3
_SCRAPS, _CONVERSATIONS, _HOPS = 0.42, 0.03, 0.015
"""Shares of the searches. The rest are questions, of which some are turned into conversations too."""
_COMMON_PART = 0.9


def token_vectors(embedder: Encoder, chat: Chat, vocab: int) -> np.ndarray:
    """The embedder's vector for each of the base model's tokens alone, less most of what they all share."""
    texts, places = np.unique(
        [chat.decode([token]).strip().lower()[:24] for token in range(vocab)], return_inverse=True
    )
    parts = []
    with doing("embedding the base model's tokens", len(texts), "tokens") as work:
        for some in chunked(texts.tolist(), 4096):
            parts.append(embedder.embed(some))
            work.done += len(some)
    vectors = np.concatenate(parts)[places]
    return quantised(vectors - _COMMON_PART * vectors.mean(0))


def train_encoder(
    model: Decoder,
    encoder: QueryEncoder,
    courses: Sequence[Course],
    embedder: Encoder,
    chat: Chat,
    settings: Settings,
    work: epath.Path,
) -> QueryEncoder:
    lessons = [(course, lesson) for course in courses for lesson in course.lessons]
    hops = [pair for pair in lessons if pair[1].partner is not None]
    conversations = [pair for pair in lessons if pair[1].history]
    shares = np.sqrt([len(course.lessons) for course in courses])

    def sought(place: int) -> tuple[Sought, Unit]:
        rng = np.random.default_rng([settings.seed, place])
        course, draw = courses[rng.choice(len(courses), p=shares / shares.sum())], rng.random()
        lesson = course.lessons[int(rng.integers(len(course.lessons)))]
        if draw < _HOPS and hops:
            course, lesson = hops[rng.integers(len(hops))]
            one = searches.second_hop(course, lesson, rng)
        elif draw > 1 - _SCRAPS:
            one = searches.scrap(course.units[lesson.unit], lesson.unit, rng)
        else:
            if draw < _HOPS + _CONVERSATIONS and conversations:
                course, lesson = conversations[rng.integers(len(conversations))]
            one = searches.asked(course, lesson, rng)
        return one, course.units[one.unit]

    steps = settings.priming.search_steps
    steps = math.ceil(_PASSES * len(lessons) / _QUERIES) if steps is None else steps
    say(f"Teaching it to search, from {embedder.name}, in {steps:,} steps.")
    model = model.adapted(None)
    model.encoder = encoder
    optimizer = make_optimizer(dataclasses.replace(settings.sft, steps=steps, learning_rate=_RATE))
    objective = Objective(named("gates", "readout"), Routing.BASIC, search_loss, optimizer)
    stage = Stage(
        "sft", objective, SearchBatches(sought, _QUERIES, chat, embedder), steps, stored=Held(("gates", "readout"))
    )
    StageRunner(RunFolder(work), model, {"sft": lambda: stage}, lambda: None, settings.checkpointing).train()
    return encoder
