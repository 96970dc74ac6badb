"""The folder that `prepare` writes and training reads."""

import collections
import contextlib
import fcntl
import functools
import io
import itertools
import json
import os
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from ring_jax.console import printable
from ring_jax.corpus.readers.folders import UNKNOWN_FORMAT
from ring_jax.corpus.records import Document, Lesson, Triple, Unit
from ring_jax.corpus.store.catalog import Catalog
from ring_jax.corpus.store.shards import DamagedFile, Records, is_written
from ring_jax.errors import RingError, require
from ring_jax.files.scratch import scratch_folder
from ring_jax.files.storage import LiteralPath, copy_file, is_remote, require_safe_name

FORMAT_VERSION = 1
STORES = ("documents", "units", "train", "validation", "lessons")
_FILES_SHOWN = 20
_SCRATCH = ".preparing-"
_FILES = ("units.jsonl", "catalog.npz", "report.json")  # The report comes last: it marks the folder as complete.


class Prepared:
    """Prepared data. Text stays on disk until it is asked for."""

    def __init__(self, folder: epath.PathLike) -> None:
        self.folder = epath.Path(folder)
        try:
            self.report: dict[str, Any] = json.loads((self.folder / "report.json").read_text())
            version = self.report["format_version"]
        except (ValueError, KeyError, TypeError):
            raise DamagedFile(self.folder / "report.json") from None
        except OSError:
            raise RingError(f"{folder} holds no finished prepared data. Make it with `ring prepare`.") from None
        require(
            version == FORMAT_VERSION,
            f"{folder} is in format {version}, and this version reads format {FORMAT_VERSION}. Prepare the data again.",
        )
        shards = self.folder / "shards"
        try:
            self.units = Records(shards / "units", Unit)
            self.documents = Records(shards / "documents", Document)
            self.train = Records(shards / "train", Triple)
            self.validation = Records(shards / "validation", Triple)
            # Questions that a triple cannot hold, which teach only the answer adapter.
            self.lessons: Sequence[Lesson] = (
                Records(shards / "lessons", Lesson) if is_written(shards / "lessons") else ()
            )
            for store in (self.units, self.documents, self.train, self.validation):
                store.check()
            indices = _indices(shards / "indices.npz")
        except DamagedFile as error:
            again = f"remove {self.folder / 'report.json'} and repeat the command that prepared the data"
            raise DamagedFile(error.file, again) from None
        self.searchable = indices["searchable"]  # Units that may get training questions or probes.
        self.held_out = indices["held_out"]  # Units of documents that only CPT sees.
        self.uncovered = indices["uncovered"]  # Searchable units with no training triple.
        self.document_of = indices["document_of"]  # For each unit, its index in `documents`.

    @functools.cached_property
    def catalog(self) -> Catalog:
        return Catalog.load(self.folder / "catalog.npz")

    def summary(self) -> str:
        counts, lengths = self.report["counts"], self.report["lengths"]
        lines = [
            f"Documents: {counts['documents']:,}. Memory units: {counts['units']:,} "
            f"({lengths['total_unit']:,} {lengths['unit']}; the longest has {lengths['longest_unit']:,}).",
            f"Questions: {counts['train']:,} to train on, {counts['validation']:,} for validation. "
            f"Units left to probes: {counts['uncovered_units']:,}.",
        ]
        notes = {
            "Questions with no answer, a yes or a no, or a history": counts.get("lessons"),
            "Empty documents skipped": counts["empty_documents"],
            "Documents that only repeat others": counts.get("duplicate_documents"),
            "Documents whose long title was shortened": counts.get("shortened_titles"),
            "Repeated units stored once": counts["duplicate_units"],
            "Documents held out of SFT and RL": counts["held_out_documents"],
        }
        lines += [f"{note}: {count:,}." for note, count in notes.items() if count]
        for origin, key in (
            ("Questions", "dropped_questions"),
            ("The teacher's questions", "dropped_teacher_questions"),
        ):
            if dropped := self.report[key]:
                reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
                lines.append(f"{origin} dropped: {reasons}.")
        return printable("\n".join([*lines, *skipped_lines(self.report["provenance"])]))


def _indices(file: epath.Path) -> dict[str, np.ndarray]:
    try:
        with np.load(io.BytesIO(file.read_bytes()), allow_pickle=False) as stored:
            return {name: stored[name] for name in ("searchable", "held_out", "uncovered", "document_of")}
    except (OSError, EOFError, KeyError, ValueError, NotImplementedError, zipfile.BadZipFile):
        raise DamagedFile(file) from None


def skipped_lines(provenance: dict[str, Any]) -> Iterator[str]:
    by_reason = collections.defaultdict(list)
    for name, reason in itertools.zip_longest(provenance.get("skipped_files", ()), provenance.get("skip_reasons", ())):
        by_reason[reason or UNKNOWN_FORMAT].append(name.replace("\n", "\\n"))
    for reason, names in by_reason.items():
        rest = ", and more that report.json lists" if len(names) > _FILES_SHOWN else ""
        why, _, advice = reason.partition(". ")
        listed = f"Files skipped, {why} ({len(names):,}): {', '.join(names[:_FILES_SHOWN])}{rest}."
        yield f"{listed} {advice}." if advice else listed


@contextlib.contextmanager
def staged(out: epath.Path) -> Iterator[epath.Path]:
    """A local folder to work in, whose results move to `out` if nothing is raised."""
    require_safe_name(out)
    is_text = os.fsencode(out).decode(errors="replace") == os.fspath(out)
    require(is_text, f"The name of {out} is not UTF-8, which ArrayRecord needs. Choose another folder.")
    require(out.is_dir() or not out.exists(), f"{out} is a file. Choose a folder for the prepared data.")
    if not (out / "shards" / "documents").exists():
        for name in _FILES:
            require(not (out / name).exists(), f"{out / name} would be overwritten. Choose another folder.")
    remote, created = is_remote(out), not out.exists()
    with contextlib.ExitStack() as stack:
        try:
            if not remote:
                out.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_alone_in(out))
                stack.callback(lambda: created and not any(out.iterdir()) and out.rmdir())
                for abandoned in LiteralPath(out).glob(f"{_SCRATCH}*"):  # Left by a kill.
                    abandoned.rmtree()
            # Inside `out` where possible: the system's temporary folder is often small, and a rename copies nothing.
            scratch = stack.enter_context(
                scratch_folder() if remote else tempfile.TemporaryDirectory(None, _SCRATCH, out)
            )
        except OSError as error:
            raise RingError(f"Cannot write to {out}: {error.strerror}. Choose another folder.") from None
        yield (folder := epath.Path(scratch))
        _publish(folder, out)


@contextlib.contextmanager
def _alone_in(folder: epath.Path) -> Iterator[None]:
    """The lock is on the folder itself, so it leaves no file behind, and ends with the process."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot lock a folder.
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RingError(
                    f"Another process is preparing {folder}. Wait for it, or choose another --out."
                ) from None
        yield
    finally:
        os.close(descriptor)


def _publish(folder: epath.Path, out: epath.Path) -> None:
    for name in reversed(_FILES):
        (out / name).unlink(missing_ok=True)
    names = []
    for store in (f"shards/{name}" for name in STORES):
        (out / store).mkdir(parents=True, exist_ok=True)
        for stale in LiteralPath(out / store).glob("*.array_record"):
            stale.unlink()
        names += [f"{store}/{file.name}" for file in (folder / store).iterdir()]
    for name in (*names, "shards/indices.npz", *_FILES):
        if is_remote(out):
            copy_file(folder / name, out / name)
        else:
            (folder / name).replace(out / name)
