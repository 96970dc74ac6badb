"""Variants of a tokenizer. One looks words up in a table, which gives the same tokens several times as quickly."""

import copy
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

from tokenizers import Tokenizer

Encode = Callable[[str], list[int]]

_SPACE_AFTER_A_WORD = re.compile(r" (?<=[\w!-~] )")
_LONGEST_WORD, _MOST_WORDS = 32, 2**19
_QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PATTERNS = (_QWEN, _QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))
"""Qwen's and Llama 3's. Like GPT-2's, they always cut before such a space, and look neither back nor across it."""


def by_words(tokenizer: Tokenizer, spec: Mapping[str, Any]) -> Encode:
    """`spec` is its `tokenizer.json`. One that might join two words is given whole texts."""

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False).ids

    if not _keeps_words_apart(spec):
        return encode
    opening, following = _Table(encode, ""), _Table(encode, " ")

    def looked_up(text: str) -> list[int]:
        first, *rest = _SPACE_AFTER_A_WORD.split(text)
        return [*opening[first], *itertools.chain.from_iterable(map(following.__getitem__, rest))]

    return looked_up


def without_first_space(spec: Mapping[str, Any]) -> tuple[dict[str, Any] | None, bool]:
    """For a tokenizer that puts a space before a text: one that does not, and whether it does so after a marker."""
    spec = dict(spec) | copy.deepcopy({key: spec[key] for key in ("normalizer", "pre_tokenizer")})
    steps = (spec["normalizer"] or {}).get("normalizers", [])
    if prepends := [step for step in steps if step["type"] == "Prepend"]:
        steps.remove(prepends[0])
        return spec, True
    whole = spec["pre_tokenizer"] or {"type": None}
    for step in whole.get("pretokenizers", [whole]):
        if step["type"] == "Metaspace" and (scheme := step.get("prepend_scheme", "always")) != "never":
            step.pop("add_prefix_space", None)
            step["prepend_scheme"] = "never"
            return spec, scheme == "always"
    return None, True


def _keeps_words_apart(spec: Mapping[str, Any]) -> bool:
    whole, cuts = spec["pre_tokenizer"] or {"type": None}, False
    for step in whole.get("pretokenizers", [whole]):
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                cuts |= step.get("use_regex", True)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"} if pattern in PATTERNS:
                cuts = True
            case {"type": "Digits"}:
                pass
            case _:
                return False
    return cuts and spec["normalizer"] in (None, {"type": "NFC"}) and not spec["model"].get("dropout")


class _Table(dict[str, tuple[int, ...]]):
    def __init__(self, encode: Encode, before: str) -> None:
        self._encode, self._before = encode, before

    def __missing__(self, word: str) -> tuple[int, ...]:
        tokens = tuple(self._encode(self._before + word))
        if len(self) >= _MOST_WORDS:
            self.clear()
        if len(word) <= _LONGEST_WORD:
            self[word] = tokens
        return tokens
