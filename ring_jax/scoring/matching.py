"""Compares a response with gold answers. Rewards and evaluation share these, so that they cannot disagree."""

import collections
import re
import unicodedata
from collections.abc import Sequence

_ARTICLES = frozenset({"a", "an", "the"})
# Kana and Han are written without spaces, so each character counts as a word.
_UNSPACED = re.compile("[\u3005-\u3007\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af]")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_DECIMAL_POINT = re.compile(r"(?<=\d)\.(?=\d)")


def normalise(text: str) -> str:
    """The words of `text`, one space apart, without case, punctuation or English articles.

    A number stays one word, so "5" is found in neither "3.5" nor "5,000".
    """
    text = _THOUSANDS_COMMA.sub("", unicodedata.normalize("NFKC", text).casefold())
    text = ".".join(_blank_punctuation(piece) for piece in _DECIMAL_POINT.split(text))
    return " ".join(word for word in _UNSPACED.sub(r" \g<0> ", text).split() if word not in _ARTICLES)


def has_answer(response: str, answers: Sequence[str]) -> bool:
    """Whether the response holds one of the answers, as whole words."""
    padded = f" {normalise(response)} "
    return any(f" {answer} " in padded for answer in _normalise_answers(answers))


def exact_match(response: str, answers: Sequence[str]) -> bool:
    """Whether the response is one of the answers and nothing more."""
    return normalise(response) in _normalise_answers(answers)


def f1(response: str, answers: Sequence[str]) -> float:
    """The best F1, over the answers, between its words and the response's."""
    said = collections.Counter(normalise(response).split())
    golds = (collections.Counter(answer.split()) for answer in _normalise_answers(answers))
    return max((2 * (said & gold).total() / (said.total() + gold.total()) for gold in golds), default=0.0)


def substring_overlap(a: str, b: str) -> float:
    """The longest common substring's length over the longer string's, so that padding gains nothing.

    It is literal: case and punctuation count. Equal strings score 1 even when empty, as a missing title is.
    """
    if a == b:
        return 1.0
    shorter, longer = sorted((a, b), key=len)
    # The window only grows or slides, so this makes at most len(shorter) searches, each of them in C.
    best = 0
    for end in range(1, len(shorter) + 1):
        if shorter[end - best - 1 : end] in longer:
            best += 1
    return best / len(longer)


def _blank_punctuation(text: str) -> str:
    # Marks are kept because Indic scripts write vowels with them; `\w` would split those words.
    return "".join(character if unicodedata.category(character)[0] in "LMN" else " " for character in text)


def _normalise_answers(answers: Sequence[str]) -> list[str]:
    """Leaves out answers with no words, which every response would hold."""
    return [words for answer in answers if (words := normalise(answer))]
