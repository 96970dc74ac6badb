"""Decides what a `train` call means for its folder: a new run, a branch, or a run to resume.

Everything here only reads, so a refusal leaves every folder as it was.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

from etils import epath

from ring_jax import recipes
from ring_jax.console import warn
from ring_jax.corpus import readers
from ring_jax.corpus.readers.fields import Mapped
from ring_jax.corpus.store.catalogs import MAIN
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.errors import require
from ring_jax.files.new_folder import is_empty
from ring_jax.model.base import Base
from ring_jax.parallel import hosts
from ring_jax.parallel.room import require_room
from ring_jax.recipes import recipe_of, resolved
from ring_jax.run import migrate
from ring_jax.run.base_model import stored_base
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import STAGES, Manifest, differences, stages_named
from ring_jax.run.primer import Primer
from ring_jax.settings import Settings
from ring_jax.training.preparing import checksums

_OF_RL = dict.fromkeys(("rl_epochs", "rl_rate", "rl_questions", "group", "minibatches"))


@dataclasses.dataclass(frozen=True)
class Parent:
    """The finished stage of another run that this one branches from."""

    folder: RunFolder
    stage: str

    @classmethod
    def parse(cls, text: str) -> Self:
        path, _, stage = text.rpartition(":")
        require(path and stage.lower() in STAGES, f"--from takes RUN:STAGE, such as runs/wiki:cpt, not {text!r}.")
        folder = RunFolder.at(path)
        require(
            folder.holds_first_experts and folder.manifest.corpora.get(MAIN, {}).get("catalog") == MAIN,
            f"{path} has had documents updated or forgotten, which a branch would undo. Train a new run.",
        )
        require(
            stage.lower() in folder.finished_stages(),
            f"{path} has not finished {stage}, so nothing can branch from it.",
        )
        return cls(folder, stage.lower())

    @property
    def inherited(self) -> tuple[str, ...]:
        return STAGES[: STAGES.index(self.stage) + 1]

    @property
    def settings(self) -> Settings:
        """As they were asked for, but for the hardware and endpoints. A branch keeps its parent's recipe."""
        return recipes.as_asked(self.folder.manifest)

    def passed_on(self, settings: Settings, general: epath.PathLike | None) -> Settings:
        """A branch's settings, with the parent's in place for the stages that it inherits."""
        settings = recipes.kept(settings, self.folder.manifest)
        own, given = (recipes.resolved(one).to_dict() for one in (self.settings, settings))
        asked = self.folder.manifest.asked
        for name, parents, ours in (
            ("judge", asked["judge"], settings.judge),
            ("teacher", asked["teacher"]["endpoint"], settings.teacher.endpoint),
        ):
            if parents and not ours:
                warn(
                    f"The parent's {name} is not inherited, since it would get your key. Bind {name}/Endpoint for one."
                )
        fixed = "piece_tokens", "parameters_per_token", "width"
        old, new = ({name: one["addressing"][name] for name in fixed} for one in (own, given))
        _refuse(differences(old, new, "addressing."), "A branch needs its parent's addresses.")
        _refuse(differences(own["experts"], given["experts"], "experts."), "A branch needs its parent's experts.")
        require(
            general or "sft" in self.inherited or not self.folder.manifest.inputs["general"],
            f"{self.folder.root} was given --general. Give it to the branch too.",
        )
        kept = {name: own[name] for name in self.inherited}
        require(
            "sft" not in kept or own["addressing"]["embedder"] == given["addressing"]["embedder"],
            "The keys come from the parent's SFT. Branch from its CPT to change the embedder.",
        )
        require(
            "sft" not in kept or own["reading"] | _OF_RL == given["reading"] | _OF_RL,
            "The answer adapter and its lessons come from the parent's SFT. Branch from its CPT to change them.",
        )
        if ignored := list(differences(kept, {name: given[name] for name in kept})):
            warn("\n  ".join(["These settings have no effect, since their stage comes from the parent run.", *ignored]))
        for name in {"cpt", "sft"} - kept.keys():
            if given[name]["epochs"] != own[name]["epochs"] and given[name]["steps"] is not None:
                warn(f"{name.upper()}.epochs has no effect while {name.upper()}.steps is set. Bind that to None.")
        return settings.updated(kept)


@dataclasses.dataclass(frozen=True)
class Experiment:
    folder: RunFolder
    settings: Settings
    base: Base
    corpus: epath.PathLike | None
    questions: epath.PathLike | None
    data: epath.Path | None
    """Prepared data outside the run."""
    parent: Parent | None
    stages: tuple[str, ...]
    inputs: dict[str, Any]
    primer: Primer | None = None
    """If not the usual one for the base model."""

    @classmethod
    def check(
        cls,
        *,
        out: epath.PathLike,
        settings: Settings,
        base: epath.PathLike | Base | None,
        corpus: epath.PathLike | None,
        questions: epath.PathLike | None,
        general: epath.PathLike | None,
        stages: Sequence[str] | str | None,
        data: epath.PathLike | None = None,
        parent: Parent | None = None,
        primer: epath.PathLike | None = None,
    ) -> Self:
        folder = RunFolder.at(out)
        resuming = folder.manifest_file.exists()
        require(
            resuming or folder.lease_file.exists() or is_empty(folder.root),
            f"{out} already holds something that is not a run. Choose a new or empty folder as --out.",
        )
        require(
            not parent or parent.folder != folder, "--from and --out name the same run. A branch needs a new --out."
        )
        require(
            not resuming or folder.manifest.inputs,
            f"{out} no longer holds what `ring train` made. Use `ring add`, or choose another --out.",
        )
        require(base or parent, "Give the pretrained model as --base: a Hugging Face name or a folder.")
        require(corpus or data or parent, "Give the documents as --corpus, or prepared data as --data.")
        require(corpus or not questions, "--questions needs --corpus. Prepared data already holds its questions.")
        if parent and not corpus and not data:
            data = parent.folder.prepared

        pinned = folder if resuming else parent.folder if parent else None
        inputs: dict[str, Any] = hosts.on_primary(
            lambda: checksums(out, corpus=corpus, questions=questions, general=general)
        )
        if data:
            inputs, settings = taken_from(Prepared(data), inputs, settings)
        elif corpus and not resuming:
            hosts.on_primary(lambda: _read_through(corpus, questions, settings.data.fields))
        inputs["from"] = parent and parent.stage

        if not pinned and not isinstance(base, Base):
            require_room(resolved(settings), Base.find(str(base), weights=False).architecture, training=True)
        found = base if isinstance(base, Base) else stored_base(pinned, base) if pinned else Base.find(str(base))
        given = Primer.load(primer).require_for(found) if primer else None
        if given:
            require(
                not (parent and "sft" in parent.inherited), "The primer comes from the parent's SFT. Branch from CPT."
            )
            require(recipe_of(settings).HAS_PRIMER, f"The {settings.recipe} recipe has no use for a --primer.")
            inputs["primer"] = given.digest
        elif (
            parent
            and Primer.exists(parent.folder.primer)
            and settings.reading.enabled == parent.settings.reading.enabled
        ):
            given = Primer.load(parent.folder.primer)
        if parent:
            settings = parent.passed_on(settings, general)
        if resuming:
            first = folder.manifest.inputs
            changed = [
                f"--{name} is not the run's" for name in {*first, *inputs} if first.get(name) != inputs.get(name)
            ]
            _refuse(
                [*changed, *_conflicts(folder.manifest, settings)],
                f"{out} holds a different run. Repeat its first command to resume it, or choose another --out."
                + (" `ring update` takes in changed documents." if first["corpus"] != inputs["corpus"] else ""),
            )
        recipes.check(settings)
        wanted = _wanted_stages(stages, [*(parent.inherited if parent else ()), *folder.finished_stages()], parent)
        data = RunFolder.at(data).root if data else None
        return cls(folder, settings, found, corpus, questions, data, parent, wanted, inputs, given)


def _conflicts(manifest: Manifest, settings: Settings) -> list[str]:
    """A setting that is newer than the run cannot conflict."""
    return differences(resolved(settings.updated(manifest.asked)).experiment(), resolved(settings).experiment())


def _read_through(corpus: epath.PathLike, questions: epath.PathLike | None, mapped: Mapped) -> None:
    """Finds a broken row before anything is written."""
    asked = readers.read_questions(questions, mapped, keep_empty=True) if questions else ()
    for _ in itertools.chain(readers.read_documents(corpus, mapped), asked):
        pass


def _refuse(conflicts: Iterable[str], message: str) -> None:
    lines = sorted(conflicts)
    require(not lines, "\n  ".join([message, *lines]))


def taken_from(data: Prepared, inputs: dict[str, Any], settings: Settings) -> tuple[dict[str, Any], Settings]:
    """Prepared data brings its own checksums and settings. Those that the user also gave must agree with them."""
    made_from = data.report["provenance"]
    files = {name: made_from.get(name) for name in ("corpus", "questions")}
    for name, checksum in files.items():
        require(inputs[name] in (None, checksum), f"{data.folder} was not prepared from this --{name}.")
    own = {"data": migrate.data_settings(data.report["settings"]), "teacher": made_from.get("teacher", {})}
    asked, defaults = (
        set(differences(own, {name: one.to_dict()[name] for name in own})) for one in (settings, Settings())
    )
    _refuse(asked - defaults, f"{data.folder} was prepared with other settings. Prepare it again with these.")
    return inputs | files | {"data": data.report["checksum"]}, settings.updated(own)


def _wanted_stages(stages: Sequence[str] | str | None, done: Sequence[str], parent: Parent | None) -> tuple[str, ...]:
    if stages is None:
        return STAGES
    names = stages_named(stages)
    for name in names:
        require(
            not parent or name not in parent.inherited, f"{name} comes from the parent run. Leave it out of --stages."
        )
        for earlier in STAGES[: STAGES.index(name)]:
            require(
                earlier in (*names, *done),
                f"{name} needs {earlier} first. Add it to --stages, or give --from RUN:{earlier}.",
            )
    return names
