"""Ways to spare a benchmark work whose result is known. None is for timing."""

import dataclasses
import hashlib
import pathlib
import pickle
import sqlite3
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ring_jax.answering.library import Library
from ring_jax.answering.readers import Case, Judged, Reader
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.data.responses import Response
from ring_jax.ring import Ring
from ring_jax.settings.answering import Search


def look_units_up(ring: Ring) -> None:
    """In place of reciting them. The answers are those of a run that recites every unit word for word."""
    units = [dataclasses.replace(unit, source="") for unit in Prepared(ring.folder.prepared).units]
    finder: Any = ring.library.finder
    finder.recite = lambda candidates, *_: [units[one.cue] for one in candidates]


def remember_readings(library: Library, file: pathlib.Path) -> None:
    """Between methods and runs that have one adapter. Delete the file when the reader's code changes."""
    arrays = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(library.memories[0].adapter))
    file.parent.mkdir(parents=True, exist_ok=True)
    store = sqlite3.connect(file, timeout=60, isolation_level=None)
    store.execute("create table if not exists kept (key text primary key, value blob)")
    library.reader = _Remembering(library.reader, f"{library.base.arch} {hashlib.sha256(arrays).hexdigest()}", store)


@dataclasses.dataclass(frozen=True)
class _Remembering:
    reader: Reader
    identity: str
    store: sqlite3.Connection

    def _kept(self, keys: Sequence[object], make: Callable[[list[int]], Sequence[Any]]) -> list[Any]:
        names = [hashlib.sha256(f"{self.identity} {key!r}".encode()).hexdigest() for key in keys]
        rows = [self.store.execute("select value from kept where key = ?", [name]).fetchone() for name in names]
        new = [at for at, row in enumerate(rows) if row is None]
        for at, value in zip(new, make(new) if new else (), strict=True):
            rows[at] = (pickle.dumps(value),)
            self.store.execute("replace into kept values (?, ?)", [names[at], *rows[at]])
        return [pickle.loads(row[0]) for row in rows]

    def judge(self, cases: Sequence[Case]) -> Judged:
        fresh: dict[int, tuple[Judged, int]] = {}

        def judged(some: list[int]) -> list[float]:
            own = self.reader.judge([cases[at] for at in some])
            fresh.update({at: (own, row) for row, at in enumerate(some)})
            return own.log_odds.tolist()

        def written(some: list[int], search: Search) -> list[Response]:
            if not fresh.keys() >= {*some}:
                judged(some)
            return fresh[some[0]][0].write([fresh[at][1] for at in some], search)

        def write(some: Sequence[int], search: Search) -> list[Response]:
            keys = [(cases[at], search.coverage) for at in some]
            return self._kept(keys, lambda new: written([some[at] for at in new], search))

        return Judged(np.array(self._kept(cases, judged)), write)
