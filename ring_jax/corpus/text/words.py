"""Words, for probes and for comparing a question with a recollection."""

import re
import threading
import unicodedata

import Stemmer

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+(?:[-'’.,&][^\W{_UNSPACED}]+)*")
_UNSPACED_RUN = re.compile(rf"[{_UNSPACED}]+")
_PLAIN = re.compile(rf"[^\W{_UNSPACED}]+")
_ACCENT = re.compile("[\u0300-\u036f]")
_IDENTIFIER = re.compile(r"(?<![a-z0-9])[a-z0-9]+(?:[-_./:][a-z0-9]+)+")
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


def terms(text: str, whole: bool = True) -> list[str]:
    """The stems of content words, without case or accents, and pairs of characters for unspaced scripts.

    An identifier such as `AB-12-7` counts whole as well as in parts, which tells it from `AB-7-12`.
    Without `whole`, a word with no digit is cut to five letters in place of being stemmed.
    """
    if not whole:
        words = (word.removesuffix("s") for word in _PLAIN.findall(text.casefold()) if word not in STOP_WORDS)
        return [word if any(map(str.isdigit, word)) else word[:5] for word in words] + _pairs(text)
    if not hasattr(_STEMMERS, "english"):
        _STEMMERS.english = Stemmer.Stemmer("english")
    folded = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold()))
    found = _STEMMERS.english.stemWords([word for word in _PLAIN.findall(folded) if word not in STOP_WORDS])
    found += [name for name in _IDENTIFIER.findall(folded) if any(map(str.isdigit, name))]
    return found + _pairs(text)


def _pairs(text: str) -> list[str]:
    runs = _UNSPACED_RUN.findall(_UNSPACED_STOP.sub(" ", text))
    return [run[i : i + 2] for run in runs for i in range(max(1, len(run) - 1))]
