"""Opens a run, to ask it questions."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from ring_jax import cluster, hosts
from ring_jax.console import warn
from ring_jax.data.chat import Chat
from ring_jax.data.directory import Directory
from ring_jax.decode import likelihood
from ring_jax.errors import require
from ring_jax.evaluation.picture import RoutingPicture
from ring_jax.evaluation.routing import trace_single_pass, trace_wide_search
from ring_jax.model.base import Base
from ring_jax.model.decoder import Decoder
from ring_jax.model.merging import on_same_base, start_the_rest
from ring_jax.model.weights import load_decoder
from ring_jax.run import corpora
from ring_jax.run.checkpoints import restore_newest
from ring_jax.run.corpora import Store
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import STAGES
from ring_jax.search.answering import answer_all, passages
from ring_jax.search.library import Library
from ring_jax.search.memory import Memory
from ring_jax.search.records import Answer, Passage, Watch
from ring_jax.search.settings import Search
from ring_jax.workflows import recipe
from ring_jax.workflows.gin_config import read_bindings
from ring_jax.workflows.hardware import Hardware
from ring_jax.workflows.settings import Settings
from ring_jax.workflows.starting import start

BASE_STAGE = "base"


@dataclasses.dataclass(frozen=True, repr=False)
class Ring:
    """A trained model. It needs neither the corpus nor an index."""

    folder: RunFolder
    stage: str
    settings: Settings
    memories: tuple[Memory, ...]
    """One for each set of experts that was trained together, the oldest first."""
    expert_names: tuple[str, ...]
    """The corpora in each Knowledge Expert."""

    @functools.cached_property
    def memory(self) -> Library:
        """The memories as one."""
        return Library(self.memories)

    def ask(self, question: str, *, watch: Watch | None = None, **search: Any) -> Answer:
        """`watch` is shown the answer as it grows. Other keywords change `Search` settings, such as `decline=True`."""
        return answer_all(self.memory, [question], self._search(search), watch)[0]

    def ask_all(self, questions: Sequence[str], **search: Any) -> list[Answer]:
        """Answers in input order. Much quicker than asking one at a time."""
        return answer_all(self.memory, questions, self._search(search))

    def search(self, question: str, top: int = 4, **search: Any) -> list[Passage]:
        """The recalled passages alone, the best first. A question that matches no unit may get fewer than `top`."""
        return self.search_all([question], top, **search)[0]

    def search_all(self, questions: Sequence[str], top: int = 4, **search: Any) -> list[list[Passage]]:
        return passages(self.memory, questions, self._search(search), top)

    def logits(self, token_ids: Sequence[int]) -> np.ndarray:
        """[length, vocabulary] for a flat list of token ids, with learned routing."""
        ids, vocab = np.asarray(token_ids), self.memory.base.arch.vocab
        require(
            ids.ndim == 1 and ids.size and ids.dtype.kind in "iu" and ids.min() >= 0 and ids.max() < vocab,
            f"logits takes a flat list of one or more token ids, each from 0 to {vocab - 1}.",
        )
        return likelihood.logits(self.memory.model, ids.tolist())

    def routing(self, question: str) -> RoutingPicture:
        """Which expert each token of a single pass used, in each layer. A notebook draws it."""
        require(question.strip(), "The question is empty.")
        if not self.memory.has_single_pass:
            return trace_wide_search(self.memory, self.ask(question, single_pass=True), self.expert_names)
        answer = self.ask(question, single_pass=True) if len(self.memories) > 1 else Answer(question)
        return trace_single_pass(self.memory, answer, self.settings.search, self.expert_names)

    def explain(self, answer: Answer) -> RoutingPicture:
        """The same for an answer that `ask` gave under the run's own `Search` settings."""
        if self.settings.search.single_pass and self.memory.has_single_pass:
            return trace_single_pass(self.memory, answer, self.settings.search, self.expert_names)
        return trace_wide_search(self.memory, answer, self.expert_names)

    def _search(self, changes: dict[str, Any]) -> Search:
        return recipe.resolved(self.settings.updated({"search": changes})).search

    def __repr__(self) -> str:
        return f"Ring({str(self.folder.root)!r}, stage={self.stage!r})"


def load(
    run: epath.PathLike,
    *,
    stage: str | None = None,
    base: epath.PathLike | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
) -> Ring:
    """Opens a run at its newest checkpoint, read-only.

    Args:
        stage: "cpt", "sft" or "rl" for the model after that stage, or "base" for the model before training.
        base: where the base model is now, if it has moved.
        gin_files: with `gin_params`, may set `Search`, `Hardware` and `judge/Endpoint`.
    """
    return opened(run, stage, base, read_bindings(gin_files, gin_params).changes)


def opened(run: epath.PathLike, stage: str | None, base: epath.PathLike | None, changes: dict[str, Any]) -> Ring:
    cluster.join(Settings.from_dict(changes).hardware.host_timeout)
    folder = RunFolder.at(run)
    manifest = folder.manifest
    # The hardware that trained the run says nothing about this one.
    settings = dataclasses.replace(Settings.from_stored(manifest.settings), hardware=Hardware(), judge=None)
    settings = settings.updated({name: changes[name] for name in ("search", "hardware", "judge") if name in changes})

    stores, stage = corpora.stores(folder, manifest), stage.lower() if stage else None
    for store in stores:
        _require_saved(store.folder, stage)
    if manifest.pending:
        warn(f"{manifest.pending['name']} is still being added, and is left out.")

    with hosts.together():
        found = stored_base(folder, base)
    placement, chat = start(settings, found.architecture), Chat(found)
    model = load_decoder(found, settings.experts, placement.execution, untrained=stage == BASE_STAGE)
    if stage == BASE_STAGE:
        shape = corpora.shape_of(manifest, manifest.corpora)
        untrained = Memory(model, chat, corpora.catalogs(folder, manifest), shape, placement.decode_batch)
        return Ring(folder, BASE_STAGE, settings, (untrained,), ("untrained",) * settings.experts.count)
    stages, memories = zip(*memories_of(folder, stores, model, chat, placement.decode_batch, stage), strict=True)
    names = [[", ".join(store.names)] * one.model.experts.count for store, one in zip(stores, memories, strict=True)]
    return Ring(folder, stages[0], settings, memories, tuple(name for some in names for name in some))


def _require_saved(folder: RunFolder, stage: str | None) -> None:
    saved = [name for name in STAGES if folder.written(name)]
    require(stage or saved, f"{folder.root} has no checkpoint yet. Run the same `ring train` command to go on with it.")
    require(
        stage in (None, BASE_STAGE, *saved),
        f"{folder.root} has no stage {stage!r}. It has: {', '.join([BASE_STAGE, *saved])}.",
    )


def memories_of(
    folder: RunFolder, stores: Sequence[Store], model: Decoder, chat: Chat, batch: int, stage: str | None = None
) -> Iterator[tuple[str, Memory]]:
    """Each store's experts over `model`'s frozen weights, with the stage that they are from."""
    manifest = folder.manifest
    catalogs = corpora.catalogs(folder, manifest)
    for store in stores:
        settings = Settings.from_stored(store.folder.manifest.settings)
        own = on_same_base(model, settings.experts)
        directory = Directory.load(store.folder.directory_file) if settings.addressing.enabled else None
        own.index = directory.index(own.arch, own.execution.mesh) if directory else None
        name, progress = restore_newest(store.folder, [stage] if stage else STAGES, own)
        start_the_rest(own)
        index, reader = own.detach_heads()
        if not progress["finished"]:
            warn(f"{name.upper()} has not finished. This is its checkpoint at step {progress['step']}.")
        shape = corpora.shape_of(manifest, store.names)
        yield name, Memory(own, chat, catalogs, shape, batch, index, directory, store.shared_rows, reader)


def stored_base(folder: RunFolder, moved_to: epath.PathLike | None = None) -> Base:
    """The run's base model, at the revision that it was trained on."""
    stored = folder.manifest.base
    name = moved_to or stored["name"]
    require(
        moved_to or not name.startswith("/") or epath.Path(name).exists(),
        f"The run's base model is no longer at {name}. Say where it is with --base.",
    )
    base = Base.find(name, stored["revision"] if str(name) == stored["name"] else None)
    pinned = base.revision is not None and base.revision == stored["revision"]  # Spares hashing gigabytes.
    require(
        pinned or hosts.on_primary(lambda: base.checksum) == stored["checksum"],
        f"{folder.root} was trained on other weights than those now at {name}. Give the original base model as --base.",
    )
    return base
