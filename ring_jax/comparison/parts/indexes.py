"""BM25 (bm25s) and dense (FAISS) indexes. Each is a folder that holds its passages too."""

import dataclasses
import importlib
import json
import logging
import pathlib
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from ring_jax.corpus.records import Unit
from ring_jax.corpus.store.shards import Records, write_records
from ring_jax.corpus.text.words import terms
from ring_jax.data.word_table import Postings, bm25_constants, rarity, unit_words
from ring_jax.decode.prefill import chunked
from ring_jax.errors import RingError, require
from ring_jax.files.storage import write_atomically
from ring_jax.training.embedder import Encoder

_UNITS_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True)
class Hit:
    unit: Unit
    score: float = 0.0


Hits = Sequence[Hit]


def passage_text(unit: Unit) -> str:
    return f"{unit.title}\n{unit.content}".strip()


def _library(name: str) -> Any:
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError:
        raise RingError(f"This method needs {name}. Install it with: pip install '.[compare]'") from None
    logging.getLogger(name).setLevel(logging.WARNING)  # bm25s sets itself to DEBUG.
    return module


class Index:
    def __init__(self, folder: epath.PathLike) -> None:
        """Opens what `build` wrote."""
        self.folder = pathlib.Path(folder)
        require((self.folder / "index.json").exists(), f"{folder} is not an index: it has no index.json.")
        about = json.loads((self.folder / "index.json").read_text())
        self.encoder: str | None = about["encoder"]
        self.seconds: float = about["seconds"]
        self.units = Records(self.folder / "units", Unit)
        if self.encoder:
            self._found_in = _library("faiss").read_index(str(self.folder / "vectors.faiss"))
        else:
            self._found_in = _library("bm25s").BM25.load(self.folder / "bm25", show_progress=False)

    @classmethod
    def build(
        cls,
        folder: epath.PathLike,
        units: Sequence[Unit],
        encoder: Encoder | None = None,
        prefix: str = "",
        *,
        as_finder: bool = False,
    ) -> "Index":
        """An exact inner-product index of the encoder's embeddings or, with no encoder, BM25.

        `as_finder` gives BM25 the constants, and the weight of titles, that RING's finder starts with.
        """
        folder, library, began = pathlib.Path(folder), _library("faiss" if encoder else "bm25s"), time.perf_counter()
        (folder / "index.json").unlink(missing_ok=True)
        write_records(folder / "units", units)
        texts = [prefix + passage_text(unit) for unit in units]
        if encoder:
            index = library.IndexFlatIP(encoder.embed(texts[:1]).shape[1])
            for some in chunked(texts, _UNITS_AT_ONCE):
                index.add(encoder.embed(some))
            library.write_index(index, str(folder / "vectors.faiss"))
        else:
            words = [*map(unit_words, units)] if as_finder else [*map(terms, texts)]
            index = library.BM25(*bm25_constants(sum(map(len, words)) / len(words)) if as_finder else ())
            index.index(words, show_progress=False)
            index.save(folder / "bm25", show_progress=False)
        about = {"encoder": encoder and encoder.name, "seconds": time.perf_counter() - began}
        write_atomically(epath.Path(folder / "index.json"), json.dumps(about))
        return cls(folder)

    def by_words(self, queries: Sequence[str], k: int) -> list[Hits]:
        return self.hits(*self.by_terms([*map(terms, queries)], k))

    def by_terms(self, queries: Sequence[Sequence[str]], k: int) -> tuple[np.ndarray, np.ndarray]:
        """The numbers and scores of the best passages."""
        found, scores = self._found_in.retrieve(list(queries), k=min(k, len(self.units)), show_progress=False)
        return found, scores

    def __len__(self) -> int:
        return len(self.units)

    def postings(self, term: str) -> Postings:
        """BM25's scores for it, over its rarity."""
        column, scores = self._found_in.vocab_dict.get(term), self._found_in.scores
        own = slice(0) if column is None else slice(*scores["indptr"][column : column + 2])
        return scores["indices"][own], scores["data"][own] / rarity(len(scores["data"][own]), len(self))

    def by_vectors(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The numbers, cosines and vectors of the nearest passages."""
        scores, found, vectors = self._found_in.search_and_reconstruct(queries, min(k, len(self.units)))
        return found, scores, vectors

    def hits(self, found: np.ndarray, scores: np.ndarray) -> list[Hits]:
        rows = zip(found.tolist(), scores.tolist(), strict=True)
        return [[Hit(self.units[number], score) for number, score in zip(*row, strict=True)] for row in rows]

    @property
    def stored_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file())
