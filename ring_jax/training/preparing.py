"""Prepares a corpus, for `ring prepare` and `ring train`, and the data that a run needs beside its corpus."""

import dataclasses
import fnmatch
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from etils import epath

from ring_jax.answering.generation import Request, respond
from ring_jax.bundled import BUNDLED
from ring_jax.console import counted, say
from ring_jax.corpus import prepare as corpus_prepare
from ring_jax.corpus import readers
from ring_jax.corpus.questions.synthesis import synthesise
from ring_jax.corpus.readers import files
from ring_jax.corpus.readers.datasets import Dataset
from ring_jax.corpus.readers.fields import Mapped
from ring_jax.corpus.records import Instruction, Precut, Question, Triple, Unit
from ring_jax.corpus.store.forgotten import Sieve
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.data.chat import Chat
from ring_jax.decode.prefill import chunked
from ring_jax.endpoint.cache import cached
from ring_jax.endpoint.client import Client
from ring_jax.endpoint.replies import Generate
from ring_jax.errors import require
from ring_jax.files.storage import absolute, explaining_a_full_disk
from ring_jax.model.base import Base
from ring_jax.model.decoder import Decoder
from ring_jax.model.startup import start
from ring_jax.model.weights import load_decoder
from ring_jax.run.folder import RunFolder
from ring_jax.settings import Settings

_TEACHER_TOKENS = 96


class Carried(NamedTuple):
    """What new experts take over from those that they replace."""

    documents: Sequence[Precut] = ()
    questions: Sequence[Question] = ()
    replayed: Sequence[Unit] = ()
    """These are learned, but belong to another corpus's catalog."""
    sieve: Sieve | None = None


def checksums(out: epath.PathLike, **paths: epath.PathLike | None) -> dict[str, str | None]:
    """Of the inputs, none of which may be `out` or a folder around it: it would change with every file written."""
    folder = RunFolder.at(out).root
    for name, path in paths.items():
        if path is None or Dataset.parse(path):
            continue
        root, given = files.pattern_root(path), epath.Path(path)
        stays_on_top = root == given.parent and "**" not in given.name and given.suffix
        is_written = any(fnmatch.fnmatch(own, given.name) for own in ("units.jsonl", "report.json", "run.json"))
        require(
            not (is_written and absolute(given.parent) == folder)
            and (stays_on_top or absolute(root or path) not in (folder, *folder.parents)),
            f"--out is inside --{name} ({path}), and would be read as part of it. Choose a folder elsewhere.",
        )
    return {name: None if path is None else readers.checksum(path) for name, path in paths.items()}


@explaining_a_full_disk()
def prepare(
    corpus: epath.PathLike | None,
    out: epath.PathLike,
    *,
    questions: epath.PathLike | None = None,
    base: epath.PathLike | Base | None = None,
    settings: Settings | None = None,
    carried: Carried = Carried(),
) -> Prepared:
    """Cuts the corpus into units, and adds what is `carried`. With no base, lengths are in characters."""
    settings = settings or Settings()
    mapped, skipped = settings.data.fields, readers.Skipped()
    provenance: dict[str, Any] = checksums(out, corpus=corpus, questions=questions) | vars(skipped)
    documents = readers.read_documents(corpus, mapped, skipped=skipped) if corpus else ()
    if base is not None and not isinstance(base, Base):
        base = Base.find(base, weights=settings.teacher.kind == "base")
    return corpus_prepare.prepare(
        itertools.chain(documents, carried.documents, Precut.each(carried.replayed, "(replayed) ")),
        out,
        questions=readers.read_questions(questions, mapped, keep_empty=True) if questions else carried.questions,
        settings=settings.data,
        measure=Chat(base).measure if base else None,
        teacher=_teacher(settings, base, epath.Path(out) / "teacher"),
        sieve=carried.sieve,
        provenance=provenance
        | {
            "replayed": len(carried.replayed),
            "base": base and base.name,
            "teacher": dataclasses.asdict(settings.teacher),
        },
    )


def _teacher(
    settings: Settings, base: Base | None, cache: epath.Path
) -> Callable[[Sequence[Unit], Sequence[int]], Iterable[Triple]] | None:
    generate, count = teacher_model(settings, base, cache), settings.teacher.questions_per_unit
    return (
        functools.partial(synthesise, generate=generate, questions_per_unit=count, announce=say) if generate else None
    )


def teacher_model(settings: Settings, base: Base | None, cache: epath.Path) -> Generate | None:
    teacher = settings.teacher
    if teacher.kind == "probes":
        return None
    return Client(teacher.endpoint, cache) if teacher.endpoint else _base_teacher(settings, base, cache)


def _base_teacher(settings: Settings, base: Base | None, cache: epath.Path) -> Generate:
    require(base is not None, "Teacher.kind = 'base' needs a base model. Give --base.")
    assert base is not None
    require(
        jax.process_count() == 1,
        "Teacher.kind = 'base' runs on one host. Run `ring prepare` on one, and give its folder as --data.",
    )
    placement, chat = start(settings, base.architecture), Chat(base)
    model = functools.cache(lambda: load_decoder(base, settings.experts, placement.execution))

    def generate(prompts: Sequence[str]) -> list[str | None]:
        batches = chunked([*map(Request, prompts)], placement.decode_batch)
        return [text for some in batches for text, _ in respond(model(), chat, some, _TEACHER_TOKENS)]

    return cached(generate, cache, json.dumps([base.checksum, _TEACHER_TOKENS]))


def read_general(path: epath.PathLike | None, mapped: Mapped = None) -> list[Instruction]:
    return list(
        readers.read_instructions(path, mapped) if path else readers.read_instructions(BUNDLED / "general.jsonl")
    )


def with_responses(
    general: Sequence[Instruction], model: Decoder, chat: Chat, tokens: int, batch: int, row: int
) -> list[Instruction]:
    """The base model answers the requests that came without a response, so that SFT teaches it nothing new."""
    prompts = {request.prompt for request in general if request.response is None}
    # A prompt that fills a row leaves no room for a response. It still teaches the routers.
    responses: dict[str, Any] = {prompt: ("", False) for prompt in prompts if len(chat.prompt(prompt)) >= row}
    unanswered = sorted(prompts - responses.keys(), key=lambda prompt: (len(prompt), prompt))
    if unanswered:
        say(f"The base model is answering {len(unanswered):,} general requests.")
    for some in counted(chunked(unanswered, batch), "answering general requests", "batches"):
        responses.update(zip(some, respond(model, chat, [*map(Request, some)], tokens), strict=True))
    return [Instruction(one.prompt, *responses[one.prompt]) if one.response is None else one for one in general]
