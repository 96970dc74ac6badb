"""Results, as text for standard output."""

import dataclasses
import json
import re
from typing import TYPE_CHECKING, Any

from rich.control import Control
from rich.segment import ControlType
from rich.text import Text

from ring_jax.answering.records import Answer, Passage
from ring_jax.answering.routing_picture import RoutingPicture
from ring_jax.console import console
from ring_jax.corpus.records import Location

if TYPE_CHECKING:
    from ring_jax.commands.demo import Demo
    from ring_jax.commands.update.changes import Changes

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_DEMO_QUESTIONS_SHOWN = 6
_IDS_SHOWN = 20


def _printable(text: str) -> str:
    """Recalled text must not be able to drive the terminal."""
    return _CONTROL.sub(" ", text)


def answer_json(answer: Answer, routing: RoutingPicture | None = None) -> str:
    shown = answer.to_json()
    if routing:
        shown["routing"] = vars(routing) | {"layers": [*routing.layers], "experts": routing.experts.tolist()}
    return json.dumps(shown, ensure_ascii=False)


def routing_text(routing: RoutingPicture) -> str:
    return f"\nThe expert that most layers used, and its share of their choices:\n{routing}\n"


def answer_text(answer: Answer, *, whole: bool = True) -> str:
    """With `whole=False`, the part of an unfinished answer that can no longer change."""
    text = ""
    if evidence := answer.evidence:
        text = f"Recalled: {evidence.title}" + (f"\n  {evidence.content}" if evidence.content else "")
        if not (whole or answer.answer):
            return _printable(text).rstrip("\ufffd\\")
        text += (
            f"\nVerified: word for word from {_source(answer)}. That does not show that it answers the question.\n"
            if answer.verified
            else "\nNOT verified: this matches no passage of the corpus, and may be invented.\n"
        )
    elif answer.searched and not (whole or answer.answer):
        return ""
    gap = "\n" if answer.evidence and "\n" in answer.answer else " "  # So that code can be copied as it stands.
    text = _printable(f"{text}Answer:{gap}{answer.answer}")
    if not whole:
        return text.rstrip("\ufffd\\")  # The rest of a character, or of an escape, is yet to come.
    return text + _printable(_footnote(answer))


def _source(found: Answer | Passage) -> str:
    return (found.location or Location()).within(found.source)


def _footnote(answer: Answer) -> str:
    if span := answer.span:
        return f"\nQuoted from the passage, at characters {span[0]} to {span[1]}." + _also(answer)
    if answer.evidence:
        return "\nNot a quotation: the model wrote this itself, so check it against the passage." + _also(answer)
    if nearest := answer.nearest:
        return f"\nNearest passage: {_passage_text(nearest)}"
    return ""


def _also(answer: Answer) -> str:
    others = (one for one in answer.citations if answer.evidence and one.content != answer.evidence.content)
    return "".join(f"\nAlso rests on: {_passage_text(one)}" for one in others)


def _passage_text(one: Passage) -> str:
    origin = f"word for word from {_source(one)}" if one.verified else "NOT verified"
    return f"{one.title or '(no title)'} ({origin})\n  {one.content}"


def exchange_text(answer: Answer) -> str:
    return f"Question: {_printable(answer.question)}\n{answer_text(answer)}\n"


def passages_json(question: str, passages: list[Passage]) -> str:
    return json.dumps({"question": question, "passages": [*map(dataclasses.asdict, passages)]}, ensure_ascii=False)


def passages_text(passages: list[Passage]) -> str:
    blocks = [f"{number}. {_passage_text(one)}" for number, one in enumerate(passages, 1)]
    return _printable("\n".join(blocks) or "Nothing relevant was recalled.")


def found_text(question: str, passages: list[Passage]) -> str:
    return f"Question: {_printable(question)}\n{passages_text(passages)}\n"


class Streamer:
    """Prints an answer as it grows."""

    def __init__(self) -> None:
        self._shown, self._glimpsed = "", False

    def _glimpse(self, text: str) -> None:
        """Another passage may yet be picked, so this is shown only where it can be wiped again."""
        if console.is_terminal and (text or self._glimpsed):
            line = Text(f"Recalling {' '.join(_printable(text).split())}..." if text else "", "dim")
            console.control(Control.move_to_column(0), Control((ControlType.ERASE_IN_LINE, 2)))
            line.truncate(console.width - 1)
            console.print(line, end="")
        self._glimpsed = bool(text)

    def __call__(self, answer: Answer) -> None:
        self._glimpse(answer.recalling)
        text = answer_text(answer, whole=False)
        if text.startswith(self._shown):
            print(text[len(self._shown) :], end="", flush=True)
            self._shown = text

    def finish(self, answer: Answer) -> None:
        self._glimpse("")
        text = answer_text(answer)
        print(text[len(self._shown) :] if text.startswith(self._shown) else f"\n{text}", flush=True)


def changes_text(changes: "Changes") -> str:
    kinds = {"new": changes.new, "changed": changes.changed, "gone": changes.gone}
    counts = ", ".join(f"{len(ids):,} {kind}" for kind, ids in kinds.items())
    lines = [f"Documents: {counts}, {changes.unchanged:,} unchanged."]
    for kind, ids in (kinds | {"forgotten": changes.forgotten, "unreadable": changes.unreadable}).items():
        lines += [f"  {kind:<11}{one}" for one in ids[:_IDS_SHOWN]]
        lines += (
            [f"  {kind:<11}and {len(ids) - _IDS_SHOWN:,} more, which --json lists"] if len(ids) > _IDS_SHOWN else []
        )
    if changes.forgotten:
        lines.append("What was forgotten is left out. --unforget ID learns it again.")
    return _printable("\n".join(lines))


def exam_text(exam: dict[str, Any]) -> str:
    columns = {
        "has_answer": "HasAnswer",
        "f1": "F1",
        "tells_apart": "tells answered from not",
        "yes_or_no": "yes or no",
    }
    lines = ["On lessons that it was not trained on:"]
    for name, marks in exam["subjects"].items():
        figures = ", ".join(f"{label} {marks[key]:.0%}" for key, label in columns.items() if key in marks)
        lines.append(f"  {name} ({marks['questions']}): {figures or 'too few to examine'}")
    said = "says it, with" if exam["says_yes_or_no"] else "is not sure enough to say it, and gives"
    return _printable("\n".join([*lines, f"Asked for a yes or a no, it {said} the sentence that decides."]))


def info_text(info: dict[str, Any]) -> str:
    revision = f" at {info['base']['revision'][:12]}" if info["base"]["revision"] else ""
    lines = [
        f"Run:    {info['run']} ({'finished' if info['finished'] else 'not finished'})",
        f"Base:   {info['base']['name']}{revision}",
    ]
    for name, corpus in info["corpora"].items():
        sizes = "{documents:,} documents, {units:,} units, {train:,} training questions".format(**corpus)
        added = f", added {corpus['added']}" if corpus["added"] else ""
        added += f", revised {corpus['revised']}" if corpus["revised"] else ""
        lines.append(f"Corpus: {name}: {sizes}{added}, in expert {', '.join(map(str, corpus['experts']))}")
        if check := corpus["recital"]:
            lines.append(
                "        {recited:,} of {units:,} units were recited word for word in training".format(**check)
            )
        if withheld := corpus["withheld"]:
            lines.append(f"        Its weights hold {withheld:,} old unit(s), which `ring forget RUN --erase` removes")
    lines += _stage_lines(info["stages"])
    if adding := info["adding"]:
        lines += [f"Adding: {adding['name']}", *(f"  {line}" for line in _stage_lines(adding["stages"]))]
    changed = [f"  {name} = {value!r}" for name, value in info["changed"].items()]
    lines += ["Settings, where they are not the defaults:", *changed] if changed else ["Settings: the defaults"]
    return _printable("\n".join(lines))


def _stage_lines(stages: dict[str, Any]) -> list[str]:
    return [
        f"{name.upper() + ':':<7} {stage['saved']:,} "
        + ("steps saved, finished" if stage["finished"] else f"of {stage['steps']:,} steps saved")
        for name, stage in stages.items()
    ]


def demo_text(demo: "Demo", run: str) -> str:
    blocks = []
    for index in range(0, len(demo.questions), len(demo.questions) // _DEMO_QUESTIONS_SHOWN):
        question = demo.questions[index]
        before = " ".join(demo.before[index].answer.split())
        blocks.append(
            f"Question: {question.question} (right answer: {question.answers[0]})\n"
            f"Before training: {_printable(before)}\n{answer_text(demo.after[index])}"
        )
    before_all, after_all = demo.scores_before.groups["all"], demo.scores_after.groups["all"]
    blocks.append(
        f"On all {len(demo.questions)} held-out questions, with 95% intervals:\n"
        f"  HasAnswer before training  {before_all['has_answer']}\n"
        f"  HasAnswer after training   {after_all['has_answer']}\n"
        f"  Evidence recall            {after_all['evidence_recall']}\n"
        f"Ask your own with: ring ask {run}"
    )
    return "\n\n".join(blocks)
