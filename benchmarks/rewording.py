"""The same question, as people also type it."""

import string
from collections.abc import Callable

import numpy as np

from ring_jax.corpus.text.words import STOP_WORDS

# None of these is among the paddings that the search is trained on.
_ORDERS = (
    "My teacher set us this for homework: {}",
    "Settle a bet between my brother and me, {}",
    "Dig through your notes and report back on {}",
    "{} - it has been bugging me all week",
    "Right, next one. Let's hear {}",
)


def as_order(question: str, rng: np.random.Generator) -> str:
    return _ORDERS[rng.integers(len(_ORDERS))].format(question.rstrip("?"))


def as_keywords(question: str, rng: np.random.Generator) -> str:
    return " ".join(word for word in question.rstrip("?").split() if word.lower() not in STOP_WORDS) or question


def with_typo(question: str, rng: np.random.Generator) -> str:
    """In a content word of four letters or more, one after the first is dropped, changed, added or swapped."""
    words = question.split()
    if places := [i for i, word in enumerate(words) if word.isalpha() and word[3:] and word.lower() not in STOP_WORDS]:
        word = words[place := rng.choice(places)]
        at = rng.integers(1, len(word) - 1)
        letter, (first, second) = rng.choice([*string.ascii_lowercase.replace(word[at], "")]), word[at : at + 2]
        edits = [second, letter + second, letter + first + second, *([second + first] if first != second else [])]
        words[place] = word[:at] + rng.choice(edits) + word[at + 2 :]
    return " ".join(words)


REWORDINGS: dict[str, Callable[[str, np.random.Generator], str]] = {
    "amid other words": as_order,
    "as keywords": as_keywords,
    "with a typing mistake": with_typo,
}
