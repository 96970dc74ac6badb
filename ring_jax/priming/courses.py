"""The lessons that a primer learns from, and those that are held out for its exam."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from etils import epath

from ring_jax.bundled import BUNDLED
from ring_jax.console import say
from ring_jax.corpus import readers
from ring_jax.corpus.questions.lessons import lessons_of
from ring_jax.corpus.records import Document, Question
from ring_jax.corpus.store.forgotten import Sieve
from ring_jax.corpus.store.ingest import Cutting, Inventory, taken_in
from ring_jax.data.chat import Chat
from ring_jax.data.lessons import Course
from ring_jax.errors import require
from ring_jax.settings.data import DataSettings

BUNDLED_FILES = BUNDLED / "lesson_passages.jsonl", BUNDLED / "lesson_questions.jsonl"
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.08, 80
_WHOLE_PASSAGES = DataSettings(sentences_per_unit=99, max_unit_length=1024)


@dataclasses.dataclass(frozen=True)
class Subject:
    """One set of questions, split by document."""

    name: str
    taught: Course
    held_out: Course

    @classmethod
    def of(
        cls, name: str, documents: Iterable[Document], questions: Sequence[Question], settings: DataSettings, chat: Chat
    ) -> Self:
        inventory = Inventory()
        units = [
            unit
            for _, own in taken_in(documents, inventory, Cutting.of(settings, chat.measure, Sieve()))
            for unit in own
        ]
        lessons = lessons_of(questions, units, inventory.units_of)
        require(lessons, f"No question of {name} could be tied to a passage. Check that each names its `document`.")
        sources = sorted({units[lesson.unit].source for lesson in lessons})
        count = min(int(_HELD_OUT_SHARE * len(sources)), _MOST_HELD_OUT)
        held = {sources[i] for i in np.random.default_rng(0).permutation(len(sources))[:count]}
        taught, held_out = (
            [one for one in lessons if (units[one.unit].source in held) == out] for out in (False, True)
        )
        say(f"{name}: {len(taught):,} lessons from {len(questions):,} questions, and {len(held_out):,} for the exam.")
        return cls(name, Course(units, taught), Course(units, held_out))

    @classmethod
    def read(cls, corpus: epath.PathLike, questions: epath.PathLike, settings: DataSettings, chat: Chat) -> Self:
        asked = [*readers.read_questions(questions, settings.fields)]
        name = "/".join(epath.Path(questions).parts[-2:])
        return cls.of(name, readers.read_documents(corpus, settings.fields), asked, settings, chat)

    @classmethod
    def bundled(cls, passages: int | None, chat: Chat) -> Self:
        documents = [*itertools.islice(readers.read_documents(BUNDLED_FILES[0]), passages)]
        ids = {document.id for document in documents}
        questions = [one for one in readers.read_questions(BUNDLED_FILES[1]) if {one.document, *one.documents} <= ids]
        return cls.of("the bundled lessons", documents, questions, _WHOLE_PASSAGES, chat)
