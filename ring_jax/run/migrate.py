"""Brings the manifest of an earlier format up to today's, as it is read."""

import dataclasses
import hashlib
from typing import Any, Self

import jax
import numpy as np
from etils import epath

from ring_jax.corpus.store.catalogs import MAIN
from ring_jax.data.directory import Directory
from ring_jax.data.word_table import Postings
from ring_jax.platform.hosts import to_numpy

_SPAN_HEAD: dict[str, float] = {"passages": 250, "questions": 512, "steps": 400, "cases": 32}
_SPAN_HEAD |= {"learning_rate": 3e-3, "rl_rate": 2e-4, "weight_decay": 0.5}
_LEAST_MATCH = 0.45
"""A row gives its own words 0.5 or more, and any other word noise with a spread of about 0.1."""


def upgrade(fields: dict[str, Any]) -> None:
    """In place. `format_version` stays as it was until the run is next written to."""
    version = fields["format_version"]
    if version < 2:
        for corpus in fields["corpora"].values():
            corpus |= {"experts": MAIN, "catalog": MAIN, "added": None}
    if version < 4:
        for corpus in fields["corpora"].values():
            # A revision left the old rows in the checkpoints, to be skipped at load, and put new ones in a file.
            if corpus.get("withheld") or corpus.get("update"):
                corpus["unswept"] = True
        for settings in (fields["asked"], fields["settings"]):
            # False was the default, and tells nothing of what the user wanted.
            settings.get("search", {}).pop("decline", None)
            if settings.get("search", {}).get("threshold") == 0.3:
                del settings["search"]["threshold"]
            for name in ("opening_bonus", "respell", "coverage", "whole_words"):
                settings.get("search", {}).pop(name, None)
            for name in ("probes_per_unit", "questions", "finder_rate"):
                settings.get("addressing", {}).pop(name, None)
            # These were for the span head. What they asked for anew is kept, as far as it still means something.
            reading = {name: x for name, x in settings.get("reading", {}).items() if x != _SPAN_HEAD.get(name)}
            if "reading" in settings:
                settings["reading"] = {name: x for name, x in reading.items() if name != "cloze"}


@dataclasses.dataclass(frozen=True, eq=False)
class Sketch:
    """Format 3's `Words`. A word has a random code, and a unit's row gives each of its words' codes a weight."""

    rows: np.ndarray

    @classmethod
    def of(cls, finder: jax.Array, trained: Directory, update: epath.Path | None, current: Directory) -> Self:
        rows, marks = to_numpy(finder)[: len(trained.lengths)], trained.fingerprints
        if update:
            later, (more, _) = Directory.load_with(update, "finder", "addresses")
            rows, marks = np.vstack([rows, more]), np.concatenate([marks, later.fingerprints])
        return cls(rows[np.isin(marks, current.fingerprints)])

    def __len__(self) -> int:
        return len(self.rows)

    def postings(self, term: str) -> Postings:
        width = self.rows.shape[1]
        bits = np.unpackbits(np.frombuffer(hashlib.shake_128(term.encode()).digest(width // 8), np.uint8))
        match = self.rows @ (2 * bits.astype(np.float32) - 1) / width**0.5
        return np.flatnonzero(match > _LEAST_MATCH), match[match > _LEAST_MATCH]
