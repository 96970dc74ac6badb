"""Words, for probes and for comparing a question with a recollection."""

import re

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+(?:[-'’.,&][^\W{_UNSPACED}]+)*")
_UNSPACED_RUN = re.compile(rf"[{_UNSPACED}]+")
_PLAIN = re.compile(rf"[^\W{_UNSPACED}]+")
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


def terms(text: str) -> list[str]:
    """Content words, cut to a crude stem, and pairs of characters for unspaced scripts."""
    found = [word.removesuffix("s")[:5] for word in _PLAIN.findall(text.casefold()) if word not in STOP_WORDS]
    for run in _UNSPACED_RUN.findall(_UNSPACED_STOP.sub(" ", text)):
        found += [run[i : i + 2] for i in range(max(1, len(run) - 1))]
    return found
