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
from ring_jax.platform.storage import shared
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

    def written(self, stage: str) -> list[epath.Path]:
        """The stage's complete checkpoints, the newest first."""
        folder = self.checkpoints(stage)
        steps = [path for path in folder.iterdir() if path.name.isdigit()] if folder.exists() else []
        return sorted(filter(ocp.utils.is_checkpoint_finalized, steps), key=lambda path: -int(path.name))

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
        return {name: value for name, value in found.items() if name not in ("sums", "held")}

    def finished_stages(self) -> list[str]:
        return [stage for stage in STAGES if self.progress(stage)["finished"]]
