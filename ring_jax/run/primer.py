"""A primer: what a base model has learned of searching and reading, for any corpus. It is a folder of two files."""

import dataclasses
import hashlib
import json
from typing import Any, Self

import numpy as np
import safetensors
import safetensors.numpy
from etils import epath

from ring_jax.errors import RingError, require
from ring_jax.files.storage import write_atomically
from ring_jax.model.adapter import Adapter
from ring_jax.model.base import Base
from ring_jax.model.decoder import Decoder
from ring_jax.model.query_encoder import QueryEncoder
from ring_jax.parallel.hosts import to_numpy

FILES = ("primer.safetensors", "primer.json")
TOKEN_VECTORS = "token_vectors"
"""The shipped primer leaves this array out, since the embedder gives it in under a minute."""


@dataclasses.dataclass(frozen=True, eq=False)
class Primer:
    base: dict[str, str]
    """The `name` and the `checksum` of the model that it is for."""
    exam: dict[str, Any]
    """How it did on lessons that it was not trained on."""
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)
    """A base model that reads well by itself has none for an adapter."""
    embedder: str | None = None
    """The one that its query encoder follows, if it has such."""

    @classmethod
    def of(cls, base: Base, exam: dict[str, Any], adapter: Adapter | None) -> Self:
        params = adapter.by_name() if adapter else {}
        arrays = {f"adapter/{name}": to_numpy(param[...]).astype(np.float16) for name, param in params.items()}
        return cls({"name": epath.Path(base.name).name, "checksum": base.checksum}, exam, arrays)

    def with_encoder(self, embedder: str | None, encoder: QueryEncoder | None) -> Self:
        arrays = {name: x for name, x in self.arrays.items() if name.startswith("adapter/")}
        if encoder is not None:
            parts = {"gates": encoder.gates.by_name(), "readout": encoder.readout}
            arrays |= {
                f"{part}/{name}": to_numpy(x[...]).astype(np.float16)
                for part in parts
                for name, x in parts[part].items()
            }
            arrays[TOKEN_VECTORS] = to_numpy(encoder.token_vectors[...])
        return dataclasses.replace(self, arrays=arrays, embedder=embedder)

    def searching_as(self, other: Self) -> Self:
        """With its own adapter, and the other's query encoder."""
        arrays = {
            name: x
            for one in (self, other)
            for name, x in one.arrays.items()
            if name.startswith("adapter/") == (one is self)
        }
        return self if other is self else dataclasses.replace(self, arrays=arrays, embedder=other.embedder)

    def _part(self, part: str) -> dict[str, np.ndarray]:
        return {name.removeprefix(f"{part}/"): x for name, x in self.arrays.items() if name.startswith(f"{part}/")}

    def encoder(self, model: Decoder) -> QueryEncoder | None:
        if not self.embedder:
            return None
        mesh = model.execution.mesh
        gates = QueryEncoder.empty_gates(model.arch, mesh).holding(self._part("gates"), mesh)
        return QueryEncoder.of(gates, self._part("readout"), self.arrays[TOKEN_VECTORS], mesh)

    @property
    def says_yes_or_no(self) -> bool:
        return bool(self.exam.get("says_yes_or_no"))

    @property
    def calibration(self) -> tuple[float, float]:
        """For a base model that reads with no adapter. One that sat no exam is not trusted to judge."""
        scale, offset = self.exam.get("calibration", (0, 0))
        return float(scale), float(offset)

    @property
    def digest(self) -> str:
        return hashlib.sha256(b"".join(self.arrays[name].tobytes() for name in sorted(self.arrays))).hexdigest()

    def adapter(self, model: Decoder) -> Adapter | None:
        if not (factors := self._part("adapter")):
            return None
        mesh = model.execution.mesh
        adapter = Adapter(model.arch, next(x for name, x in factors.items() if name.endswith("_a")).shape[-1], mesh)
        shapes = {name: param.get_value().shape for name, param in adapter.by_name().items()}
        require(shapes == {name: x.shape for name, x in factors.items()}, "The primer does not fit the base model.")
        return adapter.holding(factors, mesh)

    def require_for(self, base: Base) -> Self:
        require(
            self.base["checksum"] == base.checksum,
            f"The primer is for {self.base['name']}, whose weights are not those of {base.name}. "
            "Make one with `ring prime`.",
        )
        return self

    def save(self, folder: epath.Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / FILES[0]).write_bytes(safetensors.numpy.save(self.arrays))
        write_atomically(
            folder / FILES[1],
            json.dumps({"base": self.base, "embedder": self.embedder, "exam": self.exam}, indent=2) + "\n",
        )

    @staticmethod
    def exists(folder: epath.Path) -> bool:
        return (folder / FILES[1]).exists()

    @classmethod
    def load(cls, folder: epath.PathLike) -> Self:
        folder = epath.Path(folder)
        require(cls.exists(folder), f"{folder} is not a primer: it has no {FILES[1]}. Make one with `ring prime`.")
        try:
            about = json.loads((folder / FILES[1]).read_text())
            base = {name: about["base"][name] for name in ("name", "checksum")}
            return cls(base, about["exam"], safetensors.numpy.load((folder / FILES[0]).read_bytes()), about["embedder"])
        except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError):
            raise RingError(f"The primer in {folder} is incomplete or damaged. Restore it, or make it again.") from None
