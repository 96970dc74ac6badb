"""Mends a question's typing mistakes from the passages that its other words brought."""

import re
from collections.abc import Callable, Iterable

from ring_jax.corpus.records import Unit
from ring_jax.corpus.text.words import terms
from ring_jax.data.chat import Chat

_WORD = re.compile(r"`[^`]*`|\b[A-Za-z]{3,30}\b")


def _shortened(word: str) -> set[str]:
    """Two words share one of these if a letter was dropped, added, changed or swapped. The first letter stays."""
    return {word, *(word[:at] + word[at + 1 :] for at in range(1, len(word)))}


def respelled(chat: Chat, question: str, units: Iterable[Unit], is_known: Callable[[str], bool]) -> str:
    """No word is a mistake if it is in backticks, `is_known` to the corpus, or one token of the base model's."""
    text = " ".join(f"{unit.title} {unit.content}" for unit in units).lower().replace("`", " ")
    stems, words = set(terms(text)), [word for word in dict.fromkeys(_WORD.findall(text)) if len(word) > 3]

    def mended(found: re.Match[str]) -> str:
        typed = found[0].lower()
        common = any(len(chat.encode(f" {one}")) == 1 for one in (typed, typed.title()))
        if common or not typed.isalpha() or stems.issuperset(terms(typed)):
            return found[0]
        near = _shortened(typed)
        meant = next((word for word in words if word[0] == typed[0] and near & _shortened(word)), None)
        return found[0] if meant is None or is_known(typed) else meant

    return _WORD.sub(mended, question)
