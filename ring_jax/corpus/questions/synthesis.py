"""Has a teacher model write training questions for memory units.

Each call shows the teacher one sentence and asks for one question. The sentence is the reference, so the teacher need
not quote it, and a task this small is within reach of a small model.
"""

import collections
import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence

from ring_jax.console import counted
from ring_jax.corpus.records import Triple, Unit
from ring_jax.corpus.text.units import sentence_spans
from ring_jax.endpoint.replies import Generate, without_thinking
from ring_jax.errors import require
from ring_jax.evaluation.matching import has_answer, normalise

_CALLS_PER_CHUNK = 4096
_WORDS_ALWAYS_SHORT = 6  # A longer answer may take up half of its sentence, and no more.


@dataclasses.dataclass(frozen=True)
class _Language:
    prompt: str
    again: str  # Replies are cached by prompt, so a second question on a sentence needs a prompt of its own.


# The sentence stands in running text: given a labelled form, a small model copies the form instead of filling it in.
_ENGLISH = _Language(
    prompt="""\
Write a quiz question about the sentence, in the sentence's language, then its short answer. The question must name \
its subject. The answer must be a few words copied from the sentence.{again}

For example, for "It is fed by a glacier and freezes over every November." (about Lake Ostrin), you would write:
Question: In which month does Lake Ostrin freeze over?
Answer: November

Now write a question and its answer for "{sentence}" (about {title}).""",
    again=" This is question {number} about the sentence: choose a less obvious detail, or other words.",
)
_CHINESE = _Language(
    prompt="""\
请根据句子用中文出一道问答题，并给出简短的答案。问题要写明所问的对象，答案必须是句子中的几个字。{again}

例如，对于“它的湖水来自冰川，每年十一月结冰。”（关于澜溪湖），你可以写：
问题：澜溪湖每年几月结冰？
答案：十一月

现在请为“{sentence}”（关于{title}）写出问题和答案。""",
    again="这是关于这个句子的第{number}道题，请换一个细节或换一种问法。",
)

_HAN = re.compile("[\u3400-\u4dbf\u4e00-\u9fff]")
_KANA = re.compile("[\u3040-\u30ff]")
_QUESTION_LABEL = re.compile(r"(?:question|q|问题|問題|问)\s*\d*\s*[:：]", re.IGNORECASE)
_ANSWER_LABEL = re.compile(r"(?:\b(?:short answer|answer|a)|答案|答)\s*\d*\s*[:：]", re.IGNORECASE)
_QUESTION = re.compile(r"[^\n?？؟]+[?？؟]")
_DECORATION = re.compile(r"^[ \t]*(?:```.*|[-*#>]+[ \t]|\d+[.)][ \t])|\*\*", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class _Request:
    unit: int
    sentence: str
    prompt: str


def synthesise(
    units: Sequence[Unit],
    indices: Sequence[int],
    generate: Generate,
    *,
    questions_per_unit: int = 3,
    announce: Callable[[str], None],
) -> Iterator[Triple]:
    """Yields up to `questions_per_unit` triples for each of the units at `indices`, a chunk of calls at a time.

    A unit may get none. The caller covers those with rule-made probes.
    """
    require(questions_per_unit >= 1, f"Teacher.questions_per_unit must be 1 or more, not {questions_per_unit}.")
    announce(
        f"The teacher will get {len(indices) * questions_per_unit:,} calls: {questions_per_unit} for each of "
        f"{len(indices):,} units, less any whose replies are already cached."
    )
    counts: collections.Counter[str] = collections.Counter()
    chunk_size = max(1, _CALLS_PER_CHUNK // questions_per_unit)
    for start in counted(range(0, len(indices), chunk_size), "asking the teacher", "batches"):
        chunk = indices[start : start + chunk_size]
        requests = [request for index in chunk for request in _requests(units[index], index, questions_per_unit)]
        replies = generate([request.prompt for request in requests])
        asked: set[tuple[int, str]] = set()
        for request, reply in zip(requests, replies, strict=True):
            if reply is None:
                counts["failed"] += 1
                continue
            question, answer = _parse(reply)
            key = (request.unit, normalise(question))
            if key in asked or not _is_usable(question, answer, request.sentence):
                counts["rejected"] += 1
                continue
            asked.add(key)
            counts["kept"] += 1
            yield Triple(question, answer, request.sentence, request.unit, "teacher")
        counts["covered"] += len({unit for unit, _ in asked})
    announce(
        f"Teacher questions: {counts['kept']:,} kept, {counts['rejected']:,} rejected, {counts['failed']:,} failed. "
        f"{len(indices) - counts['covered']:,} of {len(indices):,} units are left to rule-made probes."
    )


def _requests(unit: Unit, index: int, count: int) -> Iterator[_Request]:
    """Takes the unit's sentences in turn, the longest first: a short one is often a heading, with nothing to ask."""
    language = _CHINESE if _is_chinese(unit.content) else _ENGLISH
    slices = dict.fromkeys(unit.content[start:end] for start, end in sentence_spans(unit.content))
    sentences = sorted(filter(normalise, slices), key=len, reverse=True) or [unit.content]
    for turn, sentence in zip(range(count), itertools.cycle(sentences)):
        number = turn // len(sentences) + 1
        prompt = language.prompt.format(
            again=language.again.format(number=number) if number > 1 else "",
            # With no title, the unit's opening is the best clue to what a pronoun stands for.
            title=_as_plain_line(unit.title or unit.content[:100]),
            sentence=_as_plain_line(sentence),
        )
        yield _Request(index, sentence, prompt)


def _is_chinese(text: str) -> bool:
    words = normalise(text).split()
    return len(_HAN.findall(text)) > len(words) / 3 and not _KANA.search(text)


def _as_plain_line(text: str) -> str:
    """Keeps a document's text from acting as a line of the prompt, or as a chat marker on the server."""
    return " ".join(text.replace("<", "< ").split())


def _parse(reply: str) -> tuple[str, str]:
    """The first question in a reply and its answer. What cannot be found is empty."""
    text = _DECORATION.sub("", without_thinking(reply))
    if pair := _parse_json(text):
        return pair
    # Small models drop the labels, so the question mark is what finds the question.
    text = _QUESTION_LABEL.split(text, maxsplit=1)[-1]
    question = _QUESTION.search(text)
    if not question:
        return "", ""
    rest = _QUESTION_LABEL.split(text[question.end() :], maxsplit=1)[0]
    answer = _ANSWER_LABEL.split(rest, maxsplit=1)[-1].lstrip('"” \t\r\n').partition("\n")[0]
    return question[0].strip(' \t"“'), answer.strip(' \t\r"“”`').rstrip(".。")


def _parse_json(text: str) -> tuple[str, str] | None:
    """Models that were tuned on JSON write it unasked."""
    try:
        fields, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
    except ValueError:
        return None
    fields = {name.lower(): value for name, value in fields.items()}
    question, answer = fields.get("question", fields.get("问题")), fields.get("answer", fields.get("答案"))
    if isinstance(question, str) and isinstance(answer, str | int | float):
        return question.strip(), str(answer).strip()
    return None


def _is_usable(question: str, answer: str, sentence: str) -> bool:
    """Whether the answer is a short part of the sentence, and the question does not give it away."""
    answer_words, sentence_words = len(normalise(answer).split()), len(normalise(sentence).split())
    return (
        bool(normalise(question))
        and has_answer(sentence, [answer])
        and answer_words < sentence_words
        and answer_words <= max(_WORDS_ALWAYS_SHORT, sentence_words / 2)
        and not has_answer(question, [answer])
        # Small models slip into English.
        and (bool(_HAN.search(question)) or not _is_chinese(sentence))
    )
