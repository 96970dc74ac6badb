"""Finds a base model's files, on the Hugging Face Hub or in a folder."""

import dataclasses
import functools
import hashlib
import json
import pathlib
from collections.abc import Sequence
from typing import Any, Self

import filelock
from etils import epath

from ring_jax.errors import RingError, require
from ring_jax.files.downloads import cause_of, snapshot
from ring_jax.files.storage import LiteralPath, is_remote, shared, user_cache
from ring_jax.model.config import Architecture
from ring_jax.model.families import Family, family_of

_SMALL_FILES = ("*.json", "*.jinja")
_WEIGHT_FILES = ("model*.safetensors",)


@dataclasses.dataclass(frozen=True)
class Base:
    name: str
    """A Hub name, or an absolute path."""
    revision: str | None
    folder: pathlib.Path
    unmended: bool = False
    """Runs of formats 1 and 2 were trained on its template and its spaces as they came, and must be asked so."""

    @classmethod
    def find(cls, name: epath.PathLike, revision: str | None = None, *, weights: bool = True) -> Self:
        """Fetches the config first, so that an unsupported model is refused before its weights are downloaded."""
        base = cls.fetch(str(name), revision, _SMALL_FILES)
        require(base.json("config.json"), f"The base model {name} has no config.json. Give a Hugging Face checkpoint.")
        base.architecture  # noqa: B018
        if weights:
            base = cls.fetch(base.name, base.revision)
            require(base.weight_files, f"The base model {name} has no model.safetensors. Save it in that format.")
        return base

    @classmethod
    def fetch(
        cls, name: str, revision: str | None = None, patterns: Sequence[str] = _SMALL_FILES + _WEIGHT_FILES
    ) -> Self:
        """The files of a model of any architecture."""
        if is_remote(name):
            try:
                return cls(name, None, _local_copy(epath.Path(name), patterns))
            except OSError as error:
                raise RingError(
                    f"Cannot copy the model {name} to {user_cache('bases')} ({error}). Check your access to both."
                ) from None
        folder = pathlib.Path(name).expanduser().resolve()
        if folder.is_dir():
            return cls(str(folder), None, folder)
        require(not folder.is_file(), f"{name} is a file. Give the model's whole folder, such as {folder.parent}.")
        try:
            folder = pathlib.Path(snapshot(name, revision, patterns))
        except Exception as error:  # A transfer that breaks off raises its own library's errors.
            raise RingError(
                f"The model {name} is not a folder, and could not be fetched from the Hugging Face Hub "
                f"({cause_of(error)}). Check the name and the network, or log in "
                "if the model is gated. Files that have arrived are kept."
            ) from None
        return cls(name, folder.name, folder)

    def json(self, name: str) -> dict[str, Any]:
        """One of the model's JSON files, or {} if it has no such file."""
        path = self.folder / name
        try:
            return json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise RingError(f"{path} is not valid JSON ({error}). Fetch the base model again.") from None

    @property
    def family(self) -> Family:  # Not cached: a base is pickled, and a family's rules cannot be.
        return family_of(self.json("config.json"))

    @functools.cached_property
    def architecture(self) -> Architecture:
        return Architecture.from_config(self.json("config.json"))

    @functools.cached_property
    def weight_files(self) -> list[pathlib.Path]:
        names = set(self.json("model.safetensors.index.json").get("weight_map", {}).values())
        return [self.folder / name for name in sorted(names)] or list(self.folder.glob("model.safetensors"))

    @functools.cached_property
    def checksum(self) -> str:
        """Identifies the weights, wherever they are kept."""
        digest = hashlib.sha256()
        for path in self.weight_files:
            require(path.exists(), f"{path} is missing. Fetch the base model again.")
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


def _local_copy(remote: epath.Path, patterns: Sequence[str]) -> pathlib.Path:
    """Safetensors files are memory-mapped, so a bucket's files are copied to this host, once for each version."""
    folder = pathlib.Path(user_cache("bases", hashlib.sha256(str(remote).encode()).hexdigest()[:16]))
    folder.mkdir(parents=True, exist_ok=True)
    bucket = epath.backend.fsspec_backend.fs(remote)
    wanted = {path.name: path for pattern in patterns for path in LiteralPath(shared(remote)).glob(pattern)}
    with filelock.FileLock(folder / ".lock"):
        for gone in (local for pattern in patterns for local in folder.glob(pattern) if local.name not in wanted):
            gone.unlink()
        for name, path in wanted.items():
            local, stamp, partial = (folder / f"{name}{suffix}" for suffix in ("", ".version", ".partial"))
            # A bucket's record of an object has its generation and its hash. The copy's time shows an edit here.
            version = bucket.ukey(str(path))
            if not (local.exists() and stamp.exists() and stamp.read_text() == f"{version} {local.stat().st_mtime_ns}"):
                try:
                    path.copy(partial, overwrite=True)
                    stamp.write_text(f"{version} {partial.replace(local).stat().st_mtime_ns}")
                finally:
                    partial.unlink(missing_ok=True)
    return folder
