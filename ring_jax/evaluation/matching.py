"""Compares a response with gold answers. Rewards and evaluation share these, so that they cannot disagree."""

import collections
import itertools
import re
import string
import unicodedata
from collections.abc import Sequence

# Kana and Han are written without spaces, so each character counts as a word.
_UNSPACED = "\u3005-\u3007\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_CHARACTER = re.compile(f"[{_UNSPACED}]")
_LETTER = rf"[^\W\d_{_UNSPACED}]"
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_BARE_POINT = re.compile(r"(?<![^\s(=−-])\.(?=\d)")
# After a number, a dash makes a range.
_MINUS = re.compile(rf"(?<![^\s(\[=:,~<>$€£*`\"'“{_UNSPACED}])(?<!\d.)[-−–](?=[$€£]?\d)[$€£]?")
_PART_OF_A_WORD = re.compile(
    rf"((?<=\d)\.(?=\d)|−(?=\d)|(?<={_LETTER})(?:\+\+|[+#♯♭](?!{_LETTER}|\d))"
    r"|(?:(?<=\b[A-Z])|(?<=\bAB))-(?=$|[.,;)]|\s))"
)
_JOINERS = [re.compile(rf"(?<={_LETTER})[{marks}](?={_LETTER})") for marks in (".", "'’", "‐‑-")]
_ARTICLES = frozenset({"a", "an", "the"})
_AFTER_A_LETTER = frozenset({"is", "was", "has", "and", "or"})

_SQUAD_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_SQUAD_PUNCTUATION = str.maketrans("", "", string.punctuation + "，。、；：？！（）《》〈〉「」『』【】")


def normalise(text: str) -> str:
    """The words of `text`, one space apart, without case, punctuation or English articles.

    A mark that changes a word stays in it, so "5" is found in none of "3.5", "5,000" and "-5", nor "C" in "C++".
    """
    return " ".join(_without_articles(_words(text)))


def has_answer(response: str, answers: Sequence[str]) -> bool:
    """Whether the response holds one of the answers, as whole words. One with no words must be the whole response."""
    said, literal = set(), set()
    for words in map(_words, _spellings(response)):
        said.add(_padded(_without_articles(words)))
        # Capitals may make an article look like the letter A, or the reverse.
        literal |= {_padded(words), _padded([word for word in words if word.casefold() not in _ARTICLES])}

    def holds(answer: str) -> bool:
        if not (words := _without_articles(_words(answer))):
            return bool(answer.strip()) and answer.strip().casefold() == response.strip().casefold()
        return any(_padded(words) in text for text in (said | literal if len(words) > 1 else said))

    return any(holds(spelling) for answer in answers for spelling in _spellings(answer))


def exact_match(response: str, answers: Sequence[str]) -> bool:
    """As in SQuAD 1.1's script. No response is never right."""
    return bool(response.strip()) and _squad_words(response) in map(_squad_words, answers)


def f1(response: str, answers: Sequence[str]) -> float:
    """The best F1, over the answers, between its words and the response's, as in SQuAD 1.1's script."""
    said = collections.Counter(_squad_words(response))
    golds = (collections.Counter(_squad_words(answer)) for answer in answers)
    return max((2 * (said & gold).total() / (said.total() + gold.total() or 1) for gold in golds), default=0.0)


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


def _squad_words(text: str) -> list[str]:
    return _SQUAD_ARTICLE.sub(" ", _CHARACTER.sub(r" \g<0> ", text.lower().translate(_SQUAD_PUNCTUATION))).split()


def _spellings(text: str) -> set[str]:
    """A point, an apostrophe or a hyphen may part two words or stand inside one, as in U.S., don't and e-mail."""
    spellings = {text}
    for joiner in _JOINERS:
        spellings |= {joiner.sub("", one) for one in spellings}
    return spellings


def _words(text: str) -> list[str]:
    text = _BARE_POINT.sub("0.", _THOUSANDS_COMMA.sub("", unicodedata.normalize("NFKC", text)))
    # No other minus sign is left, so that this one marks a negative number.
    pieces = _PART_OF_A_WORD.split(_MINUS.sub(" \0", text.replace("\0", " ")).replace("−", "-").replace("\0", "−"))
    pieces[::2] = map(_blank_punctuation, pieces[::2])
    pieces[1::2] = [mark + (" " if mark == "++" else "") for mark in pieces[1::2]]  # C++11 is a C++.
    return _CHARACTER.sub(r" \g<0> ", "".join(pieces)).split()


def _without_articles(words: Sequence[str]) -> list[str]:
    """In lower case. An "a" is the letter where no noun can follow, or where it is a capital after another word."""
    kept = []
    for index, (word, following) in enumerate(itertools.zip_longest(words, words[1:])):
        is_letter = word in "aA" and (following is None or following in _AFTER_A_LETTER or (word == "A" and index))
        if is_letter or word.casefold() not in _ARTICLES:
            kept.append(word.casefold())
    return kept


def _padded(words: Sequence[str]) -> str:
    return f" {' '.join(words)} ".casefold()


def _blank_punctuation(text: str) -> str:
    # Marks are kept because Indic scripts write vowels with them; `\w` would split those words.
    return "".join(character if unicodedata.category(character)[0] in "LMN" else " " for character in text)
