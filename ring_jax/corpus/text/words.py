"""Words, for probes and for comparing a question with a unit."""

import functools
import re
import threading
import unicodedata

import Stemmer
from icu4py.breakers import WordBreaker

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+(?:[-'’.,&][^\W{_UNSPACED}]+)*")
_UNSPACED_RUN = re.compile(rf"[{_UNSPACED}]+")
_PLAIN = re.compile(rf"[^\W{_UNSPACED}]+")
_ACCENT = re.compile("[\u0300-\u036f]")
_IDENTIFIER = re.compile(r"(?<![a-z0-9])[a-z0-9]+(?:[-_./:][a-z0-9]+)+")
_WITH_SIGNS = re.compile(r"\b[A-Za-z]{1,8}(?:\+\+|#)(?!\w)")
_HANGUL_RUN = re.compile("[\uac00-\ud7a3]{3,}")
_INNER_MARK = re.compile("[.,:;'’·]")
_JOINT = re.compile(r"_+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_THOUSANDS = re.compile(r"\d{1,3}(?:,\d{3})+")
_STEMMERS = threading.local()  # A stemmer must not be used by two threads at once.
_UNSPACED_STOP = re.compile("什么|哪里|哪个|哪些|多少|如何|为何|[谁哪的是了吗在和]")

STOP_WORDS = frozenset(
    """a about after all also an and any are as at be been before being between both but by can could did do does
    during each for from had has have he her his how i if in into is it its many may more most much no not of on one
    or other s she so some such than that the their them then there these they this those to under was we were what
    when where which while who whom whose why will with would you""".split()  # noqa: SIM905
)


def find_words(text: str) -> list[re.Match[str]]:
    return list(_WORD.finditer(text))


def is_unspaced(text: str) -> bool:
    """Whether most of the words are Chinese or Japanese characters."""
    return sum(map(len, _UNSPACED_RUN.findall(text))) > len(_PLAIN.findall(text))


def terms(text: str, shouted: bool | None = None) -> list[str]:
    """The stems of content words, without case or accents. ICU says where words end.

    An identifier such as `max_retries` or `AB-12-7` counts whole as well as in parts. Chinese, Japanese and Korean
    count by pairs of characters, which find a word inside a longer one. If it is `shouted`, capitals mean nothing.
    """
    if not hasattr(_STEMMERS, "english"):
        _STEMMERS.english = Stemmer.Stemmer("english")
    plain = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text)))
    shouted = plain.isupper() if shouted is None else shouted
    words = (part for word in WordBreaker(_UNSPACED_RUN.sub(" ", plain), "und") for part in _parts(word))
    found = _STEMMERS.english.stemWords([word.casefold() for word in words if not _is_stop_word(word, shouted)])
    found += [name for name in _IDENTIFIER.findall(plain.casefold()) if any(map(str.isdigit, name))]
    found += [name.casefold() for name in _WITH_SIGNS.findall(plain)]
    runs = [*_UNSPACED_RUN.findall(_UNSPACED_STOP.sub(" ", plain)), *_HANGUL_RUN.findall(plain)]
    return found + [run[i : i + 2] for run in runs for i in range(max(1, len(run) - 1))]


@functools.lru_cache(maxsize=2**16)
def _parts(word: str) -> tuple[str, ...]:
    if not any(map(str.isalnum, word)):
        return ()
    wholes = [*filter(None, _INNER_MARK.split(word))]
    parts = [part for whole in wholes if len(own := _JOINT.split(whole)) > 1 for part in own if part]
    return (*wholes, *parts, *([word.replace(",", "")] if _THOUSANDS.fullmatch(word) else ()))


def _is_stop_word(word: str, shouted: bool) -> bool:
    """The IT desk and the May rota have none."""
    is_name = word == "May" or (len(word) > 1 and word.isupper() and not shouted)
    return word.casefold() in STOP_WORDS and not is_name
