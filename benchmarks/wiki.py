"""A trained run beside BM25 on real questions, and where its wrong answers are lost.

    python -m benchmarks.wiki RUN --questions heldout.jsonl --foreign other_heldout.jsonl --general instructions.jsonl

The run must still hold its prepared data, which is what BM25 searches. Every row uses the run's own base model,
reading prompt and limit on answer length. RAG is shown as it is usually run, and with RING's `Search.copy_bonus`.
"""

import argparse
import collections
import dataclasses
import logging
import math
from collections.abc import Sequence

import bm25s

import ring_jax
from ring_jax.cli.allocator import keep_freed_memory
from ring_jax.corpus import readers
from ring_jax.corpus.prepared import Prepared
from ring_jax.corpus.records import Instruction, Question, Unit
from ring_jax.corpus.words import is_unspaced, terms
from ring_jax.decode.likelihood import log_likelihoods
from ring_jax.decode.prefill import chunked
from ring_jax.evaluation.scores import score
from ring_jax.model.experts import Routing
from ring_jax.scoring.intervals import proportion
from ring_jax.scoring.matching import has_answer, substring_overlap
from ring_jax.search.memory import Memory
from ring_jax.search.reading import Request, ShowTexts
from ring_jax.search.records import Answer, Evidence, Recollection
from ring_jax.workflows.evaluating import read_gold
from ring_jax.workflows.loading import Ring

_GENERAL_RESPONSE_TOKENS = 64
_GENERAL_BATCH = 8


@dataclasses.dataclass(frozen=True)
class Remembering(Memory):
    """Recalls and reads each thing once, so that rows which share a passage share its answer, and cost less."""

    recalled: dict[tuple, list[Recollection]] = dataclasses.field(default_factory=dict)
    responses: dict[tuple[Request, int], str] = dataclasses.field(default_factory=dict)

    def recall(self, prompts: Sequence[list[int]], width: int) -> list[list[Recollection]]:
        new = [prompt for prompt in prompts if (*prompt, width) not in self.recalled]
        self.recalled.update(zip([(*prompt, width) for prompt in new], super().recall(new, width), strict=True))
        return [self.recalled[*prompt, width] for prompt in prompts]

    def respond(self, requests: Sequence[Request], max_tokens: int, watch: ShowTexts | None = None) -> list[str]:
        new = [request for request in requests if (request, max_tokens) not in self.responses]
        self.responses.update(zip([(one, max_tokens) for one in new], super().respond(new, max_tokens), strict=True))
        return [self.responses[request, max_tokens] for request in requests]


def bm25_top(units: Sequence[Unit], questions: Sequence[Question]) -> list[Unit]:
    def tokens(texts: list[str]) -> list[list[str]]:
        if is_unspaced(units[0].content):  # bm25s splits at spaces, so Chinese gets pairs of characters.
            return [terms(text) for text in texts]
        return bm25s.tokenize(texts, stopwords="en", return_ids=False, show_progress=False)

    index = bm25s.BM25()
    index.index(tokens([f"{unit.title} {unit.content}" for unit in units]), show_progress=False)
    found, _ = index.retrieve(tokens([question.question for question in questions]), k=1, show_progress=False)
    return [units[best] for best in found[:, 0]]


def gold_unit(units: Sequence[Unit], question: Question) -> Unit:
    def fit(unit: Unit) -> tuple[bool, float]:
        shared = substring_overlap(unit.content, question.reference or "") * len(unit.content)
        return has_answer(unit.content, question.answers), shared

    return max((unit for unit in units if unit.source == question.document), key=fit)


def given(ring: Ring, questions: Sequence[Question], units: Sequence[Unit | None], bonus: float = 0) -> list[Answer]:
    """The base model's answers, with each question's unit in its prompt."""
    passages = [unit and Unit(unit.title, unit.content) for unit in units]
    requests = [Request(one.question, passage, bonus) for one, passage in zip(questions, passages, strict=True)]
    responses = ring.memory.respond(requests, ring.settings.search.max_answer_tokens)
    return [
        Answer(one.question, response, Evidence(unit.title, unit.content) if unit else None, verified=bool(unit))
        for one, response, unit in zip(questions, responses, units, strict=True)
    ]


def right(questions: Sequence[Question], answers: Sequence[Answer]) -> list[bool]:
    return [not a.declined and has_answer(a.answer, q.answers) for q, a in zip(questions, answers, strict=True)]


def print_row(name: str, ring: Ring, questions: Sequence[Question], answers: Sequence[Answer]) -> None:
    scores = score(questions, answers, ring.memory.catalog)
    figures = [scores.groups["all"][metric] for metric in ("evidence_recall", "has_answer", "f1")]
    print("|", " | ".join(map(str, [name, *figures, f"{scores.answer_words:.0f}"])), "|", flush=True)


def print_verification(name: str, units: Sequence[Unit], questions: Sequence[Question], answers: list[Answer]) -> None:
    """Checks against the corpus's text, and so does not depend on the fingerprints."""
    corpus = {(Evidence(unit.title, unit.content), unit.source) for unit in units}
    false = sum(answer.verified and (answer.evidence, answer.source) not in corpus for answer in answers)
    print(f"{name}: verified evidence that is not in the corpus: {false}")
    for verified in (True, False):
        if flags := [r for r, a in zip(right(questions, answers), answers, strict=True) if a.verified == verified]:
            print(f"  HasAnswer of the {len(flags)} with verified = {verified}: {proportion(flags)}")


def outcome(ring: Ring, question: Question, answer: Answer) -> str:
    if answer.verified and answer.evidence and has_answer(answer.evidence.content, question.answers):
        return "right" if has_answer(answer.answer, question.answers) else "misread"
    if not answer.searched:
        return "no search"
    [recalled] = ring.memory.recall([ring.memory.chat.prompt(question.question)], ring.settings.search.width)
    among = any(one.source and has_answer(one.unit.content, question.answers) for one in recalled)
    return "recalled and not picked" if among else "not recalled"


def print_declining(ring: Ring, questions: Sequence[Question], answers: list[Answer], foreign: list[Question]) -> None:
    careful = ring.ask_all([question.question for question in questions], decline=True)
    lost = [not now for was, now in zip(right(questions, answers), right(questions, careful), strict=True) if was]
    print(f"Declining loses {sum(lost)} of {len(lost)} right answers: {proportion(lost)}")
    others = ring.ask_all([question.question for question in foreign], decline=True)
    unanswered = proportion([answer.declined for answer in others])
    print(f"{len(foreign)} foreign questions are declined: {unanswered}", flush=True)


def print_harm(ring: Ring, general: Sequence[Instruction]) -> None:
    """The loss is under learned routing, as in a single pass. A wide search hands these to the Basic Expert whole."""
    memory, chat = ring.memory, ring.memory.chat
    pairs = [(chat.prompt(one.prompt), chat.encode(one.response or "")[:_GENERAL_RESPONSE_TOKENS]) for one in general]
    batches = chunked(sorted(pairs, key=lambda pair: len(pair[0])), _GENERAL_BATCH)
    searching = [p for some in batches for p in memory.search_probabilities([prompt for prompt, _ in some])]
    searches = proportion([p >= ring.settings.search.threshold for p in searching])
    print(f"{len(pairs)} general instructions start a search: {searches}")
    tokens = sum(len(response) for _, response in pairs)
    base, routed = (
        -math.fsum(log_likelihoods(memory.model, some, routing).sum() for some in batches) / tokens
        for routing in (Routing.BASIC, Routing.LEARNED)
    )
    print(f"  loss on their responses: base {base:.4f}, routed {routed:.4f} ({routed / base - 1:+.2%})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--questions", required=True, help="held-out questions, with `document` and `reference`")
    parser.add_argument("--foreign", help="questions about other documents, to measure declining")
    parser.add_argument("--general", help="instructions with responses that training did not use, to measure harm")
    parser.add_argument("--brief", action="store_true", help="leave out closed book, the gold unit and the single pass")
    parser.add_argument("--gin_param", action="append", default=[])
    args = parser.parse_args()

    keep_freed_memory()
    logging.getLogger("bm25s").setLevel(logging.WARNING)  # It sets itself to DEBUG.
    ring = ring_jax.load(args.run, gin_params=args.gin_param)
    ring = dataclasses.replace(ring, memory=Remembering(**vars(ring.memory)))
    units, questions = list(Prepared(ring.folder.prepared).units), read_gold(args.questions)
    texts = [question.question for question in questions]

    print(f"{len(questions)} questions, {len(units)} units, 95% intervals in brackets.\n")
    print("| | evidence recall | HasAnswer | F1 | words |\n| --- | --- | --- | --- | --- |")
    ours = {"RING": ring.ask_all(texts, max_general_tokens=ring.settings.search.max_answer_tokens)}
    retrieved, bonus = bm25_top(units, questions), ring.settings.search.copy_bonus
    rivals = {
        "BM25's top unit": given(ring, questions, retrieved),
        "BM25's top unit, copy bonus": given(ring, questions, retrieved, bonus),
    }
    rows = ours | rivals
    if not args.brief:
        rows["RING, single pass"] = ours["RING, single pass"] = ring.ask_all(texts, single_pass=True)
        rows["closed book"] = given(ring, questions, [None] * len(questions))
        rows["gold unit, copy bonus"] = given(ring, questions, [gold_unit(units, one) for one in questions], bonus)
    for name, answers in rows.items():
        print_row(name, ring, questions, answers)

    print()
    for name, answers in rivals.items():
        only = collections.Counter(zip(right(questions, ours["RING"]), right(questions, answers), strict=True))
        print(f"Right with RING alone: {only[True, False]}. With {name}, alone: {only[False, True]}.")
    print(
        "Outcomes:",
        dict(collections.Counter(outcome(ring, *pair) for pair in zip(questions, ours["RING"], strict=True))),
    )
    for name, answers in ours.items():
        print_verification(name, units, questions, answers)
    if args.foreign:
        print_declining(ring, questions, ours["RING"], read_gold(args.foreign))
    if args.general:
        print_harm(ring, list(readers.read_instructions(args.general)))


if __name__ == "__main__":
    main()
