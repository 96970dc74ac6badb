"""What a run remembers of its corpus: fingerprints and document ids, and none of the text."""

import dataclasses
import hashlib
import io
import re
import unicodedata
import zipfile
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from etils import epath

from ring_jax.corpus.records import Unit
from ring_jax.errors import RingError

# How a document took part in SFT and RL: with a user's questions, with synthetic ones only, or not at all.
COVERAGES = ("neither", "probes", "questions")

_WORD = re.compile(r"\w+")


def unit_fingerprint(unit: Unit) -> bytes:
    # Qwen's tokenizer composes accents, so its models can recall only that form.
    title, content = (unicodedata.normalize("NFC", text) for text in (unit.title, unit.content))
    return _fingerprint(f"{len(title)}:{title}{content}")  # The length keeps ("ab", "c") apart from ("a", "bc").


def question_fingerprint(question: str) -> bytes:
    """The same for questions that differ only in case, spacing or punctuation."""
    return _fingerprint(" ".join(_WORD.findall(unicodedata.normalize("NFKC", question).casefold())))


def fingerprint_array(fingerprints: Iterable[bytes]) -> np.ndarray:
    return np.fromiter(fingerprints, "S16")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Catalog:
    """Each array of fingerprints is sorted, for binary search."""

    unit_fingerprints: np.ndarray
    unit_documents: np.ndarray  # The document of each of `unit_fingerprints`.
    name_fingerprints: np.ndarray  # Of ids and titles.
    name_documents: np.ndarray
    id_bytes: np.ndarray  # All the ids, end to end: a fixed-width array would pad each to the longest.
    id_offsets: np.ndarray
    coverages: np.ndarray  # For each document, an index into COVERAGES.
    question_fingerprints: np.ndarray

    @classmethod
    def build(
        cls,
        *,
        ids: Sequence[str],
        titles: Sequence[str],
        coverages: np.ndarray,
        unit_fingerprints: np.ndarray,
        document_of: np.ndarray,
        question_fingerprints: np.ndarray,
    ) -> Self:
        """The first three arguments have an entry for each document, and the next two for each unit."""
        names = fingerprint_array([*map(_id_fingerprint, ids), *map(_title_fingerprint, titles)])
        by_name, by_unit = np.argsort(names, kind="stable"), np.argsort(unit_fingerprints)
        encoded = [identifier.encode() for identifier in ids]
        return cls(
            unit_fingerprints=unit_fingerprints[by_unit],
            unit_documents=document_of[by_unit].astype(np.int32),
            name_fingerprints=names[by_name],
            name_documents=(by_name % len(ids)).astype(np.int32),
            id_bytes=np.frombuffer(b"".join(encoded), np.uint8),
            id_offsets=np.cumsum([0, *map(len, encoded)]),
            coverages=coverages.astype(np.uint8),
            question_fingerprints=np.unique(question_fingerprints),
        )

    def source(self, unit: Unit) -> str | None:
        """The id of the document that holds a unit with exactly this title and content."""
        found = self.unit_documents[_matches(self.unit_fingerprints, unit_fingerprint(unit))]
        if not found.size:
            return None
        start, end = self.id_offsets[found[0] : found[0] + 2]
        return self.id_bytes[start:end].tobytes().decode()

    def coverage(self, document: str | None) -> str | None:
        """One of COVERAGES, by id or else by title. None for an unknown name, or a title whose documents differ."""
        if not document:
            return None
        for fingerprint in (_id_fingerprint(document), _title_fingerprint(document)):
            found = set(self.coverages[self.name_documents[_matches(self.name_fingerprints, fingerprint)]].tolist())
            if found:
                return COVERAGES[found.pop()] if len(found) == 1 else None
        return None

    def trained_on(self, question: str) -> bool:
        """Whether the question was used for training or for early stopping."""
        return self.question_fingerprints[_matches(self.question_fingerprints, question_fingerprint(question))].size > 0

    def of_first(self, documents: int) -> Self:
        """Without the units and names of the later documents."""
        units, names = self.unit_documents < documents, self.name_documents < documents
        return dataclasses.replace(
            self,
            unit_fingerprints=self.unit_fingerprints[units],
            unit_documents=self.unit_documents[units],
            name_fingerprints=self.name_fingerprints[names],
            name_documents=self.name_documents[names],
        )

    def save(self, path: epath.PathLike) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, **vars(self))
        epath.Path(path).parent.mkdir(parents=True, exist_ok=True)
        epath.Path(path).write_bytes(buffer.getvalue())

    @classmethod
    def load(cls, path: epath.PathLike) -> Self:
        try:
            with np.load(io.BytesIO(epath.Path(path).read_bytes()), allow_pickle=False) as arrays:
                return cls(**{field.name: arrays[field.name] for field in dataclasses.fields(cls)})
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise RingError(
                f"The catalog {path} is missing or damaged. Restore it, or prepare the data again."
            ) from error


def title_key(title: str) -> str:
    """Titles are compared without case, and with underscores as spaces, as SQuAD and Wikipedia write them."""
    return " ".join(title.replace("_", " ").casefold().split())


def _id_fingerprint(identifier: str) -> bytes:
    return _fingerprint(f"id:{identifier}")


def _title_fingerprint(title: str) -> bytes:
    return _fingerprint(f"title:{title_key(title)}")


def _fingerprint(text: str) -> bytes:
    # A model can spell a lone surrogate in the JSON that it recalls.
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


def _matches(fingerprints: np.ndarray, fingerprint: bytes) -> slice:
    key = np.array(fingerprint, "S16")
    return slice(np.searchsorted(fingerprints, key, "left"), np.searchsorted(fingerprints, key, "right"))
