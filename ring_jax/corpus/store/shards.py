"""Dataclass records in ArrayRecord shards, for random access to more data than fits in memory."""

import bisect
import contextlib
import dataclasses
import hashlib
import itertools
import json
import operator
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar, overload

from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter
from etils import epath

from ring_jax.errors import RingError
from ring_jax.files.scratch import scratch_folder
from ring_jax.files.storage import LiteralPath, copy_file, is_remote, write_atomically

T = TypeVar("T")

RECORDS_PER_SHARD = 100_000
_INDEX = "index.json"
_READ_AHEAD = 1024


class DamagedFile(RingError):
    def __init__(self, file: object, advice: str = "prepare the data again") -> None:
        super().__init__(f"{file} is missing, incomplete or damaged. Restore it from a copy, or {advice}.")
        self.file = file


def is_written(path: epath.PathLike) -> bool:
    return (epath.Path(path) / _INDEX).exists()


def write_records(path: epath.PathLike, records: Iterable[Any]) -> int:
    """Writes dataclass instances to the folder `path`, in place of any there, and returns how many."""
    with RecordWriter(path) as writer:
        for record in records:
            writer.write(record)
    return writer.count


class RecordWriter:
    """Writes records one at a time. The index is written last and only on success, so a broken store never opens.

    A field that takes no part in comparing records is not stored.
    """

    def __init__(self, path: epath.PathLike) -> None:
        self.count = 0
        self._folder = epath.Path(path)
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / _INDEX).unlink(missing_ok=True)
        for stale in LiteralPath(self._folder).glob("*.array_record"):
            stale.unlink()
        # ArrayRecord writes only to local files.
        self._scratch = contextlib.ExitStack() if is_remote(path) else None
        self._local = epath.Path(self._scratch.enter_context(scratch_folder())) if self._scratch else self._folder
        self._digest = hashlib.sha256()
        self._sizes: list[int] = []
        self._shard: ArrayRecordWriter | None = None

    def write(self, record: Any) -> None:
        if self._shard is None:
            # One record a group, so that reading a record decodes no other.
            file = self._local / _shard_name(len(self._sizes))
            self._shard = ArrayRecordWriter(os.fspath(file), "group_size:1,uncompressed")
            self._sizes.append(0)
        values = [getattr(record, field.name) for field in dataclasses.fields(record) if field.compare]
        data = json.dumps(values, ensure_ascii=False, default=operator.index).encode()
        self._shard.write(data)
        self._digest.update(data)
        self._sizes[-1] += 1
        self.count += 1
        if self._sizes[-1] == RECORDS_PER_SHARD:
            self._finish_shard()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._finish_shard()
        if self._scratch:
            self._scratch.close()
        if error_type is None:
            index = {"sizes": self._sizes, "sha256": self._digest.hexdigest()}
            write_atomically(self._folder / _INDEX, json.dumps(index))

    def _finish_shard(self) -> None:
        if self._shard is None:
            return
        shard, self._shard = self._shard, None
        shard.close()
        if self._scratch:
            name = _shard_name(len(self._sizes) - 1)
            copy_file(self._local / name, self._folder / name)
            (self._local / name).unlink()


class Records(Sequence[T]):
    """The records in the folder `path`, as instances of `cls`. Threads may share it, and it can be pickled."""

    def __init__(self, path: epath.PathLike, cls: type[T]) -> None:
        self._folder, self._cls = epath.Path(path), cls
        try:
            index = json.loads((self._folder / _INDEX).read_text())
            self.checksum: str = index["sha256"]
            self._starts = [0, *itertools.accumulate(map(operator.index, index["sizes"]))]
        except (OSError, ValueError, KeyError, TypeError):
            raise DamagedFile(self._folder / _INDEX) from None
        self._readers: dict[int, ArrayRecordReader] = {}
        self._lock = threading.Lock()
        self._cache: str | None = None

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[each] for each in position]
        shard = bisect.bisect_right(self._starts, position) - 1
        offset = position - self._starts[shard]
        return self._read(shard, offset, offset + 1)[0]

    def __iter__(self) -> Iterator[T]:
        for shard, (start, end) in enumerate(itertools.pairwise(self._starts)):
            for offset in range(0, end - start, _READ_AHEAD):
                yield from self._read(shard, offset, min(offset + _READ_AHEAD, end - start))

    def __repr__(self) -> str:
        # Grain compares this on restore. It names the content and not the place, so a run can be moved.
        return f"Records({self._cls.__name__}, count={len(self)}, sha256={self.checksum})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, (os.fspath(self._folder), self._cls)

    def check(self) -> None:
        """Finds a shard that was cut short before training needs it. In a bucket that would mean fetching them all."""
        for shard, (start, end) in enumerate(itertools.pairwise(() if is_remote(self._folder) else self._starts)):
            self._read(shard, end - start - 1, end - start)

    def _read(self, shard: int, start: int, end: int) -> list[T]:
        try:
            with self._lock:
                if shard not in self._readers:
                    self._readers[shard] = self._open(shard)
                rows = self._readers[shard].read(start, end)
        except (RuntimeError, IndexError, ValueError, FileNotFoundError):  # A damaged shard may look empty.
            raise DamagedFile(self._folder / _shard_name(shard)) from None
        except OSError as error:
            raise RingError(f"Cannot read {self._folder / _shard_name(shard)}: {error}") from None
        return [self._cls(*(tuple(v) if isinstance(v, list) else v for v in json.loads(row))) for row in rows]

    def _open(self, shard: int) -> ArrayRecordReader:
        file = self._folder / _shard_name(shard)
        if is_remote(file):
            # One download costs less than a request for every record.
            if self._cache is None:
                scratch = contextlib.ExitStack()
                self._cache = scratch.enter_context(scratch_folder())
                weakref.finalize(self, scratch.close)
            remote, file = file, epath.Path(self._cache) / file.name
            copy_file(remote, file)
        options = "readahead_buffer_size:0,max_parallelism:0"
        return ArrayRecordReader(os.fspath(file), options, file_reader_buffer_size=1 << 12)


def _shard_name(shard: int) -> str:
    return f"{shard:05d}.array_record"
