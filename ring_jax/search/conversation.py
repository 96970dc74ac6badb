"""Rewrites a question that leans on the turns before it, so that it stands alone.

An earlier question's *subject* is what it named of its passage's title. A later question is taken to be about that
subject if the subject's own passages match it about as well as any other does, if it points back with "it" or
"what about", or if it is too vague to stand alone. This takes the finder and a few English patterns, and no writing
by the base model, which would cost seconds and may be too small for it.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from ring_jax.corpus.records import Location, Unit
from ring_jax.corpus.text.words import find_words, is_unspaced, terms
from ring_jax.data.chat import History, Turn
from ring_jax.data.finding import question_words
from ring_jax.errors import require
from ring_jax.search.records import Answer, Lead, Way
from ring_jax.search.settings import Search

_MOST_TURNS, _LONGEST_TURN, _LONGEST_NAME = 4, 500, 60
_FEW_WORDS = 3
_ON_A_PASSAGE = 0.4
"""The share of a request's weight that a unit must hold, for the request to have a subject or to follow one."""
_AS_WELL, _AS_WELL_IF_POINTED_AT = 0.75, 0.5
_BEST, _NEAR_THE_BEST = Search(width=1, threshold=0), Search(width=32, threshold=0)

_ASKING = r"(?:who|whom|whose|what|when|where|which|why|how|is|are|was|were|do|does|did|can|has|have)\b"
_ABOUT = r"(?:(?:what|how) about|i meant?)\b"
_FILLER = re.compile(r"^(?:(?:and|so|but|ok|okay|then|also|thanks|no(?=,)|sorry)\b\W*)+", re.I)
_ELLIPSIS = re.compile(rf"(?:{_ABOUT}|(?!{_ASKING}))\s*(?:(?:for|with|in|on) )?(?P<rest>[^?]+?)[?.!\s]*", re.I)
_PRONOUN = re.compile(
    r"\b(?:(?P<owning>its|his|their|her(?= \w))|it|he|she|him|her|they|them|(?:this|that)(?: one)?(?=\W*$))\b", re.I
)
_PERSON = ("he", "she", "him", "his", "her")

Locate = Callable[[Unit], Location | None]


@dataclasses.dataclass(frozen=True)
class _Topic:
    subject: str
    question: str
    """The last one on it, as it stands alone."""
    reply: str = ""


def history_of(given: Iterable[Answer | Mapping[str, str]]) -> History:
    """From earlier answers, or from messages with a `role` and a `content`."""
    turns: list[Turn] = []
    for one in given:
        if isinstance(one, Answer):
            turns += Turn("user", one.question), Turn("assistant", one.answer)
            continue
        require(
            isinstance(one, Mapping)
            and one.get("role") in ("system", "user", "assistant")
            and isinstance(one.get("content"), str),
            f"A history holds answers, or messages of a role (system, user or assistant) and content: not {one!r:.60}",
        )
        turns.append(Turn(one["role"], one["content"].encode(errors="replace").decode()))
    return tuple(turns)


def standalone(way: Way, questions: Sequence[str], histories: Sequence[History], locate: Locate) -> list[str]:
    """A question that needs no history comes back as it is."""
    chats = [[*_exchanges(history), (question, "")] for question, history in zip(questions, histories, strict=True)]
    texts = [*dict.fromkeys(asked for chat in chats if len(chat) > 1 for asked, _ in chat)]
    found = zip(texts, way.find(texts, _BEST) if texts else (), strict=True)
    leads = {text: own[0] for text, own in found if own and (own[0].share >= _ON_A_PASSAGE or not _is_scored(own[0]))}
    distinct = [*dict.fromkeys(leads.values())]
    recited = dict(zip(distinct, way.recite(distinct), strict=True))
    units = {text: _without_folder(passage[0], locate) for text, lead in leads.items() if (passage := recited[lead])}

    def resolved(chat: Sequence[tuple[str, str]]) -> str:
        topic: _Topic | None = None
        finder: Way | None = None
        for asked, reply in chat:
            if followed := _following(finder, asked, units.get(asked), topic) if topic else None:
                topic = dataclasses.replace(followed, reply=reply)
            elif asked in units:
                topic = _Topic(_subject(asked, units[asked]), asked, reply)
                finder = way if _is_scored(leads[asked]) else None
            elif len(question_words(asked)) > 1:  # "Thanks" does not change the subject.
                topic = None
        return followed.question if followed else asked

    return [*map(resolved, chats)]


def _is_scored(lead: Lead) -> bool:
    """Only a finder's scores add up over words."""
    return isinstance(lead.cue, int)


def _exchanges(history: History) -> list[tuple[str, str]]:
    pairs = (
        (turn.content[-_LONGEST_TURN:].strip(), after.content.strip() * (after.role == "assistant"))
        for turn, after in itertools.pairwise([*history, Turn("user", "")])
        if turn.role == "user" and turn.content.strip()
    )
    return [*pairs][-_MOST_TURNS:]


def _shared(question: str, text: str) -> str:
    """The question's words that the text has too, with the small words between them."""
    held = set(terms(text))
    if is_unspaced(question):
        return "".join(character for character in question if character.isalnum() and character in text)
    words = find_words(question)
    named = [at for at, word in enumerate(words) if held.intersection(terms(word[0]))]
    within = range(named[0], named[-1] + 1) if named else ()
    return re.sub(r"['’]s$", "", " ".join(words[at][0] for at in within if at in named or not terms(words[at][0])))


def _without_folder(unit: Unit, locate: Locate) -> Unit:
    folder = ((locate(unit) or Location()).file or "").rpartition("/")[0]
    return dataclasses.replace(unit, title=unit.title.removeprefix(f"{folder} > "))


def _page(unit: Unit) -> str:
    return unit.title.partition(" > ")[0]


def _subject(question: str, unit: Unit) -> str:
    """Failing the title's words, the title itself if the text is about it; and else what the question shares."""
    page = _page(unit)
    is_name = terms(page) and set(terms(page)) <= set(terms(unit.content))
    return _shared(question, page) or page * bool(is_name) or _shared(question, f"{unit.title} {unit.content}")


def _following(way: Way | None, typed: str, found: Unit | None, topic: _Topic) -> _Topic | None:
    """The topic after this question, if the question follows on from it. `found` is what it finds alone."""
    question, subject = _FILLER.sub("", typed.strip()), topic.subject
    words, pronoun = question_words(question), _PRONOUN.search(question)
    if not (words or pronoun) and re.match(_ASKING, question, re.I):  # Such as "When?"
        return _Topic(subject, f"{question.rstrip('?')} {re.sub(rf'(?i)^{_ASKING} *', '', topic.question)}")
    if len(typed) > _LONGEST_TURN or not terms(subject) or set(terms(subject)) <= set(words) or not (words or pronoun):
        return None
    page = set(terms(_page(found))) if found else set()
    names_another = 2 * len(page.intersection(words)) >= len(page) > 0 and not page >= set(terms(subject))
    elliptic = re.match(_ABOUT, question, re.I) or re.match(r"\W*and\b", typed, re.I)
    if elliptic and (ellipsis := _ELLIPSIS.fullmatch(question)):
        return _completed(way, _PRONOUN.sub("the", ellipsis["rest"]), names_another, topic)

    near, best, whole = _matches(way, question, subject) if way else (0.0, 0.0, 0.0)
    is_vague = len(words) <= _FEW_WORDS and (re.match(_ASKING, question, re.I) or question.endswith("?") or not words)
    if not pronoun:
        # A vague question's words are in the corpus, and name nothing there.
        follows = near > max(_AS_WELL * best, _ON_A_PASSAGE * whole) or (is_vague and way and found)
        return _Topic(subject, f"{subject}: {question}") if follows and not names_another else None
    if not (near > _AS_WELL_IF_POINTED_AT * best or is_vague):
        return None
    is_name = 0 < len(topic.reply) <= _LONGEST_NAME and topic.reply.istitle()
    if pronoun[0].lower() in _PERSON and is_name and re.match(r"who\b", topic.question, re.I):
        subject = topic.reply
    named = subject + "'s" * bool(pronoun["owning"])
    return _Topic(subject, question[: pronoun.start()] + named + question[pronoun.end() :])


def _completed(way: Way | None, rest: str, is_a_page: bool, topic: _Topic) -> _Topic:
    """Asking "what about X" wants either the subject's X, or the same thing of X."""
    aspect, name = _Topic(topic.subject, f"What is {rest} of {topic.subject}?"), re.sub("^the ", "", rest, flags=re.I)
    other = _Topic(name, topic.question.replace(topic.subject, name, 1))
    if is_a_page:
        return other if topic.subject in topic.question else _Topic(name, f"What is {rest}?")
    if way is None or topic.subject not in topic.question:
        return aspect
    near, best, _ = _matches(way, rest, topic.subject)
    [leads] = way.find([other.question], _BEST)
    return other if near < _AS_WELL_IF_POINTED_AT * best and leads and leads[0].share >= _ON_A_PASSAGE else aspect


def _matches(way: Way, question: str, subject: str) -> tuple[float, float, float]:
    """The question's best score among the subject's units, its best among all, and its whole weight."""
    alone, about, both = way.find([question, subject, f"{question} {subject}"], _NEAR_THE_BEST)
    before = {lead: lead.score for lead in about}
    near = max((lead.score - before[lead] for lead in both if lead in before), default=0.0)
    return (near, alone[0].score, alone[0].score / alone[0].share) if alone else (0.0, 0.0, 0.0)
