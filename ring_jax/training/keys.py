"""Gives units their keys and their words."""

from collections.abc import Sequence

import numpy as np

from ring_jax.console import counted, doing
from ring_jax.corpus.records import Unit
from ring_jax.corpus.text.words import STOP_WORDS, find_words
from ring_jax.data.key_table import KeyTable
from ring_jax.data.word_table import WordTable
from ring_jax.decode.prefill import chunked
from ring_jax.model.query_encoder import quantised
from ring_jax.settings.default_recipe import Addressing
from ring_jax.training.embedder import Encoder

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_SAMPLED, _UNITS_AT_ONCE = 256, 512
_OF_ENGLISH = {word for word in STOP_WORDS if len(word) > 2} - {"was", "also", "will", "all", "her"}
_LEAST_ENGLISH = 0.04
"""About a quarter of English prose is those words, and less of code or tables. Other languages have next to none."""


def embedder_for(addressing: Addressing, units: Sequence[Unit]) -> str | None:
    if addressing.embedder != "auto":
        return addressing.embedder
    sample = (units[number] for number in range(0, len(units), -(-len(units) // _SAMPLED)))
    words = [word[0].lower() for unit in sample for word in find_words(unit.content)]
    return ENGLISH if sum(word in _OF_ENGLISH for word in words) >= _LEAST_ENGLISH * len(words) else MULTILINGUAL


def key_table(units: Sequence[Unit], embedder: Encoder | None) -> KeyTable:
    """A unit's key starts as the embedder's vector for it."""
    words = WordTable.of(counted(units, "listing the units' words", "units"))
    if embedder is None:
        return KeyTable.of(words)
    parts = [quantised(embedder.embed([""]))[:0]]
    with doing("giving the units their keys", len(units), "units") as work:
        for some in chunked(range(len(units)), _UNITS_AT_ONCE):
            texts = [f"{unit.title}\n{unit.content}".strip() for unit in map(units.__getitem__, some)]
            parts.append(quantised(embedder.embed(texts)))
            work.done += len(some)
    return KeyTable.of(words, np.concatenate(parts))
