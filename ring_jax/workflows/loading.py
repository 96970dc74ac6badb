"""Opens a run, to ask it questions or to describe it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from ring_jax import cluster, hosts
from ring_jax.console import warn
from ring_jax.data.chat import Chat
from ring_jax.errors import require
from ring_jax.evaluation.routing import RoutingPicture, trace_routing
from ring_jax.inference import likelihood
from ring_jax.inference.answering import Answer, Search, Watch, answer_all
from ring_jax.inference.recall import Memory
from ring_jax.model.base import Base
from ring_jax.model.weights import load_decoder
from ring_jax.run.checkpoints import restore_learned
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import STAGES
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
    memory: Memory

    def ask(self, question: str, *, watch: Watch | None = None, **search: Any) -> Answer:
        """`watch` is shown the answer as it grows. Other keywords change `Search` settings, such as `decline=True`."""
        return answer_all(self.memory, [question], self._search(search), watch)[0]

    def ask_all(self, questions: Sequence[str], **search: Any) -> list[Answer]:
        """Answers in input order. Much quicker than asking one at a time."""
        return answer_all(self.memory, questions, self._search(search))

    def logits(self, token_ids: Sequence[int]) -> np.ndarray:
        """[length, vocabulary] for a flat list of token ids, with learned routing."""
        ids, vocab = np.asarray(token_ids), self.memory.model.arch.vocab
        require(
            ids.ndim == 1 and ids.size and ids.dtype.kind in "iu" and ids.min() >= 0 and ids.max() < vocab,
            f"logits takes a flat list of one or more token ids, each from 0 to {vocab - 1}.",
        )
        return likelihood.logits(self.memory.model, ids.tolist())

    def routing(self, question: str) -> RoutingPicture:
        """Which expert each token of a single pass used, in each layer. A notebook draws it."""
        require(question.strip(), "The question is empty.")
        return trace_routing(self.memory, question, self.settings.search)

    def _search(self, changes: dict[str, Any]) -> Search:
        return self.settings.updated({"search": changes}).search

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
    changes = read_bindings(gin_files, gin_params).changes
    cluster.join(Settings.from_dict(changes).hardware.host_timeout)
    folder = RunFolder.at(run)
    manifest = folder.manifest
    # The hardware that trained the run says nothing about this one.
    settings = dataclasses.replace(Settings.from_stored(manifest.settings), hardware=Hardware(), judge=None)
    settings = settings.updated({name: changes[name] for name in ("search", "hardware", "judge") if name in changes})

    saved = {name: checkpoint for name in STAGES if (checkpoint := folder.latest(name))}
    require(stage or saved, f"{folder.root} has no checkpoint yet. Run the same `ring train` command to go on with it.")
    stage = (stage or list(saved)[-1]).lower()
    require(
        stage in (BASE_STAGE, *saved),
        f"{folder.root} has no stage {stage!r}. It has: {', '.join([BASE_STAGE, *saved])}.",
    )
    if stage in saved and not folder.progress(stage)["finished"]:
        warn(f"{stage.upper()} has not finished. This is its checkpoint at step {folder.progress(stage)['step']}.")

    with hosts.together():
        found = stored_base(folder, base)
    placement = start(settings, found.architecture)
    model = load_decoder(found, settings.experts, placement.execution)
    if stage in saved:
        restore_learned(saved[stage], model)
    memory = Memory(model, Chat(found), folder.catalog, folder.unit_shape, placement.decode_batch)
    return Ring(folder, stage, settings, memory)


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


def info(run: epath.PathLike) -> dict[str, Any]:
    """What a run holds and how far it has come."""
    folder = RunFolder.at(run)
    manifest = folder.manifest
    stages = {}
    for name in STAGES:
        progress = folder.progress(name)
        stages[name] = {
            "steps": manifest.settings[name]["steps"],
            "saved": progress["step"],
            "finished": progress["finished"],
        }
    return {
        "run": str(folder.root),
        "format_version": manifest.format_version,
        "base": manifest.base,
        "finished": all(stages[name]["finished"] for name in manifest.stages),
        "steps_saved": sum(stage["saved"] for stage in stages.values()),
        "stages": stages,
        "corpora": {name: corpus["counts"] for name, corpus in manifest.corpora.items()},
        "settings": manifest.settings,
    }
