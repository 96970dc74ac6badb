"""Checks that every number, name and piece of code in a written answer stands in the passages that it cites."""

import re
from collections.abc import Sequence

from ring_jax.corpus.records import Unit
from ring_jax.corpus.text import quotes
from ring_jax.corpus.text.words import STOP_WORDS
from ring_jax.data.chat import Chat

_STEP = re.compile(r"^\s*\d{1,2}[.)] ", re.M)
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_WORD = re.compile(r"(?<![^\W\u3040-\u9fff])-{0,2}[^\W\u3040-\u9fff]+(?:[./][^\W\u3040-\u9fff]+)*")
_LIKE_CODE = re.compile(r"\d|_|^-|\w\w[./]\w|\w[A-Z]")
_OPENS_A_SENTENCE = re.compile(r"(?:^|[.!?:\n])[\s\"'“(*#-]*$")
_NUMBER_WORDS = frozenset(
    """zero two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
    eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand million billion""".split()  # noqa: SIM905
)


def is_grounded(answer: str, units: Sequence[Unit], chat: Chat) -> bool:
    return not ungrounded(answer, units, chat)


def ungrounded(answer: str, units: Sequence[Unit], chat: Chat) -> list[str]:
    """Its numbers, names and code that none of the units has."""
    text = "\n".join(f"{unit.title}\n{unit.content}" for unit in units)
    blocks = quotes.code_blocks(answer)
    code = [line for block in blocks for line in answer[slice(*block.code)].splitlines() if line.strip()]
    for block in reversed(blocks):
        answer = f"{answer[: block.start]}\n{answer[block.end :]}"
    code += [one["answer"] for one in quotes.INLINE.finditer(answer)]
    prose = _THOUSANDS.sub("", _STEP.sub("\n", quotes.INLINE.sub("…", answer)))
    words = {word.casefold() for word in _WORD.findall(_THOUSANDS.sub("", text))}
    words |= {part for word in words for part in re.split(r"(?<!\d)\.|\.(?!\d)|/|^-+", word)}

    def is_claim(word: re.Match[str]) -> bool:
        if _LIKE_CODE.search(word[0]) or word[0].casefold() in _NUMBER_WORDS:
            return True
        if len(word[0]) == 1 or word[0].lower() in STOP_WORDS - {"may"} or not word[0][0].isupper():
            return False
        # Any word has a capital at the start of a sentence. A common one is also a token without it.
        return not _OPENS_A_SENTENCE.search(prose[: word.start()]) or len(chat.encode(f" {word[0].lower()}")) > 1

    claims = (word[0] for word in _WORD.finditer(prose) if is_claim(word))
    squeezed = "".join(text.split())
    return [one for one in code if "".join(one.split()) not in squeezed] + [
        word for word in claims if word.casefold() not in words
    ]
