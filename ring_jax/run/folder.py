"""Where everything is in a run folder."""

import contextlib
import dataclasses
import json
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

from ring_jax.corpus.store.catalog import Catalog
from ring_jax.corpus.store.catalogs import MAIN
from ring_jax.data.shape import UnitShape
from ring_jax.errors import Damaged, require
from ring_jax.files.storage import files_in, shared
from ring_jax.run.manifest import STAGES, Manifest


def record(checkpoint: epath.Path) -> dict[str, Any]:
    """What a checkpoint holds beside its arrays."""
    try:
        found = json.loads((checkpoint / "progress" / "metadata").read_text())
        return {"step": found["step"], "finished": found["finished"]} | found
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise Damaged(checkpoint, "its record of progress cannot be read") from None


@dataclasses.dataclass(frozen=True)
class RunFolder:
    root: epath.Path

    @classmethod
    def at(cls, path: epath.PathLike) -> "RunFolder":
        return cls(shared(path))

    @property
    def manifest_file(self) -> epath.Path:
        return self.root / "run.json"

    @property
    def catalog_file(self) -> epath.Path:
        return self.root / "corpora" / MAIN / "catalog.npz"

    @property
    def directory_file(self) -> epath.Path:
        return self.root / "checkpoints" / "directory.npz"

    @property
    def keys_file(self) -> epath.Path:
        return self.root / "checkpoints" / "keys.npz"

    @property
    def primer(self) -> epath.Path:
        return self.root / "checkpoints" / "primer"

    @property
    def lease_file(self) -> epath.Path:
        return self.root / "writer.lock"

    @property
    def data(self) -> epath.Path:
        return self.root / "data"

    @property
    def logs(self) -> epath.Path:
        return self.root / "logs"

    def checkpoints(self, stage: str) -> epath.Path:
        return self.root / "checkpoints" / stage

    @property
    def catalog(self) -> Catalog:
        return Catalog.load(self.catalog_file)

    @property
    def manifest(self) -> Manifest:
        require(
            self.manifest_file.exists(), f"{self.root} is not a run: it has no run.json. Make one with `ring train`."
        )
        return Manifest.read(self.manifest_file)

    @property
    def unit_shape(self) -> UnitShape:
        return UnitShape(**self.manifest.corpora[MAIN]["shape"])

    @property
    def holds_first_experts(self) -> bool:
        """Whether what `ring train` made is still in use, and has not been forgotten or trained further."""
        return any(corpus["experts"] == MAIN for corpus in self.manifest.corpora.values())

    @property
    def prepared(self) -> epath.Path:
        return epath.Path(self.manifest.data) if self.manifest.data else self.data

    @property
    def named(self) -> dict[str, dict[str, Any]]:
        """The manifest's checkpoints. A folder of scratch work has no manifest."""
        return self.manifest.checkpoints if self.manifest_file.exists() else {}

    def written(self, stage: str) -> list[epath.Path]:
        """The stage's checkpoints that may be used, the newest first. Once the manifest names one, no other may."""
        named = self.named.get(stage)
        return [path for path in self.on_disk(stage) if not named or int(path.name) == named["step"]]

    def on_disk(self, stage: str) -> list[epath.Path]:
        folder = self.checkpoints(stage)
        steps = [path for path in folder.iterdir() if path.name.isdigit()] if folder.exists() else []
        return sorted(filter(ocp.utils.is_checkpoint_finalized, steps), key=lambda path: -int(path.name))

    def checked(self, stage: str) -> epath.Path:
        """The checkpoint that the manifest names, if it is all there and is the same one."""
        named = self.named[stage]
        checkpoint = self.checkpoints(stage) / str(named["step"])
        for name, size in named["files"].items():
            if not (checkpoint / name).exists() or (checkpoint / name).stat().length != size:
                raise Damaged(checkpoint, f"{name} is missing or cut short")
        if record(checkpoint).get("sums", {}).get("learned") != named["sum"]:
            raise Damaged(checkpoint, "it is not the one that run.json names")
        return checkpoint

    def naming(self, manifest: Manifest) -> Manifest:
        """The manifest, with the checkpoint of each finished stage that it does not name yet."""
        named = dict(manifest.checkpoints)
        for stage in self.finished_stages():
            if stage not in named and stage in manifest.all_stages:
                checkpoint = self.last_checkpoint(stage)
                named[stage] = {
                    "step": int(checkpoint.name),
                    "sum": record(checkpoint).get("sums", {}).get("learned"),
                    "files": {str(file.relative_to(checkpoint)): file.stat().length for file in files_in(checkpoint)},
                }
        return dataclasses.replace(manifest, checkpoints=named)

    def name_checkpoints(self) -> None:
        if self.manifest_file.exists() and (manifest := self.naming(self.manifest)) != self.manifest:
            manifest.write(self.manifest_file)

    def unname(self, stage: str) -> None:
        if stage in self.named:
            others = {name: named for name, named in self.named.items() if name != stage}
            dataclasses.replace(self.manifest, checkpoints=others).write(self.manifest_file)

    def latest(self, stage: str) -> epath.Path | None:
        """The newest whose record can be read."""
        for checkpoint in self.written(stage):
            with contextlib.suppress(Damaged):
                record(checkpoint)
                return checkpoint
        return None

    def last_checkpoint(self, stage: str) -> epath.Path:
        latest = self.latest(stage)
        assert latest is not None, f"{stage} has no checkpoint"
        return latest

    @property
    def newest_checkpoint(self) -> epath.Path:
        return self.last_checkpoint(self.finished_stages()[-1])

    def progress(self, stage: str) -> dict[str, Any]:
        """At least `step` and `finished`."""
        latest = self.latest(stage)
        found = record(latest) if latest else {"step": 0, "finished": False}
        return {name: value for name, value in found.items() if name not in ("sums", "held", "grids")}

    def saved_stages(self) -> list[str]:
        """Those that the manifest names, and any that was asked for and has begun to save."""
        manifest = self.manifest
        return [stage for stage in manifest.all_stages if stage in manifest.checkpoints or self.on_disk(stage)]

    def finished_stages(self) -> list[str]:
        return [stage for stage in STAGES if self.progress(stage)["finished"]]
