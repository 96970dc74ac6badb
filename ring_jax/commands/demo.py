"""`ring demo`: trains on the bundled corpus of invented facts, and answers held-out questions before and after."""

import dataclasses
from collections.abc import Sequence

from etils import epath

from ring_jax.answering.generation import Request
from ring_jax.answering.records import Answer
from ring_jax.bundled import BUNDLED, DEMO_BASE
from ring_jax.commands.train import train
from ring_jax.console import never_silent, say
from ring_jax.corpus.readers import read_gold
from ring_jax.corpus.records import Question
from ring_jax.evaluation.scores import Scores, score
from ring_jax.recipes import recipe_of
from ring_jax.settings.bindings import configure


@dataclasses.dataclass(frozen=True)
class Demo:
    questions: list[Question]
    before: list[Answer]
    after: list[Answer]
    scores_before: Scores
    scores_after: Scores


def demo(out: epath.PathLike, gin_files: Sequence[epath.PathLike] = (), gin_params: Sequence[str] = ()) -> Demo:
    say(
        f"The demo downloads {DEMO_BASE} (270 MB) and an embedder from the Hugging Face Hub, unless it has them.\n"
        f"It then trains on 12 passages of invented, model-written facts, into {out}.\n"
        "That takes a few minutes on 2 CPU cores."
    )
    has_primer = recipe_of(configure(gin_files, gin_params)).HAS_PRIMER  # Then the documents alone will do.
    ring = train(
        BUNDLED / "demo_corpus.jsonl",
        DEMO_BASE,
        out,
        questions=None if has_primer else BUNDLED / "demo_train.jsonl",
        gin_files=gin_files,
        gin_params=gin_params,
    )
    questions = read_gold(BUNDLED / "demo_heldout.jsonl")
    texts, memory = [question.question for question in questions], ring.library
    say(f"Answering {len(questions)} held-out questions, with the base model and with the trained one.")
    with never_silent():
        closed_book = memory.respond([*map(Request, texts)], ring.settings.search.max_answer_tokens)
        after = ring.ask_all(texts)
    before = [Answer(text, response) for text, response in zip(texts, closed_book, strict=True)]
    return Demo(
        questions, before, after, score(questions, before, memory.catalog), score(questions, after, memory.catalog)
    )
