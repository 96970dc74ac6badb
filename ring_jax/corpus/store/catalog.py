"""What a run remembers of its corpus: fingerprints, document ids and locations, and none of the text."""

import dataclasses
import functools
import hashlib
import io
import json
import re
import unicodedata
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from etils import epath

from ring_jax.corpus.records import Location, Precut, Unit
from ring_jax.errors import RingError

# How a document took part in SFT and RL: with a user's questions, with synthetic ones only, or not at all.
COVERAGES = ("neither", "probes", "questions")

# A row for each unit of each document, in their order. A unit that several documents hold has a row in each.
# `unit` indexes the catalog's fingerprints, and a line or page of 0 is not known.
MEMBER = np.dtype([(name, "<i4") for name in ("document", "unit", "first_line", "last_line", "page")])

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
    members: np.ndarray
    origin_bytes: np.ndarray  # Each document's file and URL, as JSON.
    origin_offsets: np.ndarray

    @classmethod
    def build(
        cls,
        *,
        ids: Sequence[str],
        titles: Sequence[str],
        origins: Sequence[tuple[str | None, str | None]],
        coverages: np.ndarray,
        unit_fingerprints: np.ndarray,
        members: np.ndarray,
        question_fingerprints: np.ndarray,
    ) -> Self:
        """The first four arguments have an entry for each document. An origin is a file and a URL."""
        names = fingerprint_array([*map(id_fingerprint, ids), *map(_title_fingerprint, titles)])
        by_name = np.argsort(names, kind="stable")
        return cls(
            **_held(unit_fingerprints, members),
            **_packed("id", ids),
            **_packed("origin", [*map(json.dumps, origins)]),
            name_fingerprints=names[by_name],
            name_documents=(by_name % len(ids)).astype(np.int32),
            coverages=coverages.astype(np.uint8),
            question_fingerprints=np.unique(question_fingerprints),
        )

    @functools.cached_property
    def ids(self) -> list[str]:
        return [self._text("id", document) for document in range(len(self.coverages))]

    def source(self, unit: Unit) -> str | None:
        """The id of the first document that holds a unit with exactly this title and content."""
        found = self.unit_documents[_matches(self.unit_fingerprints, unit_fingerprint(unit))]
        return self._text("id", found[0]) if found.size else None

    def location(self, unit: Unit) -> Location | None:
        """In that same document."""
        for member in self._first_members[_matches(self.unit_fingerprints, unit_fingerprint(unit))]:
            location = self._location(member)
            return location if location.file or location.url else None
        return None

    def _location(self, member: np.void) -> Location:
        document, _, first, last, page = member.tolist()
        file, url = json.loads(self._text("origin", document) or "[null, null]")
        return Location(file, (first, last) if first else None, page or None, url)

    def layout(self) -> dict[str, list[tuple[bytes, Location]]]:
        """Each document's units, in order: their fingerprints, and where they stand."""
        held: dict[str, list[tuple[bytes, Location]]] = {name: [] for name in self.ids}
        for member, fingerprint in zip(self.members, self.in_order.view("V16").tolist(), strict=True):
            held[self.ids[member["document"]]].append((fingerprint, self._location(member)))
        return held

    @property
    def in_order(self) -> np.ndarray:
        """The fingerprints of each document's units, end to end."""
        return self.unit_fingerprints[self.members["unit"]]

    def documents(self, units: Mapping[bytes, Unit], prefix: str = "") -> list[Precut]:
        """Put together from these units, by their fingerprints. Any that is not among them is left out."""
        known = {name: [(units[mark], at) for mark, at in own if mark in units] for name, own in self.layout().items()}
        return [Precut.of(prefix + name, own) for name, own in known.items() if own]

    @functools.cached_property
    def _first_members(self) -> np.ndarray:
        return self.members[np.unique(self.members["unit"], return_index=True)[1]]

    @property
    def openers(self) -> np.ndarray:
        """The fingerprints of the documents' first units."""
        first = self._first_members
        starts = self.members[np.diff(self.members["document"], prepend=-1) != 0]
        return self.unit_fingerprints[starts["unit"][first["document"][starts["unit"]] == starts["document"]]]

    def coverage(self, document: str | None) -> str | None:
        """One of COVERAGES, by id or else by title. None for an unknown name, or a title whose documents differ."""
        if not document:
            return None
        for fingerprint in (id_fingerprint(document), _title_fingerprint(document)):
            found = set(self.coverages[self.name_documents[_matches(self.name_fingerprints, fingerprint)]].tolist())
            if found:
                return COVERAGES[found.pop()] if len(found) == 1 else None
        return None

    def trained_on(self, question: str) -> bool:
        """Whether the question was used for training or for early stopping."""
        return self.question_fingerprints[_matches(self.question_fingerprints, question_fingerprint(question))].size > 0

    def keeping(self, kept: np.ndarray) -> Self:
        """With nothing left of the documents that this mask leaves out, but the units that others hold too."""
        numbers, documents = (np.cumsum(kept) - 1).astype(np.int32), np.flatnonzero(kept).tolist()
        members, names = self.members[kept[self.members["document"]]], kept[self.name_documents]
        members["document"] = numbers[members["document"]]
        return dataclasses.replace(
            self,
            **_held(self.unit_fingerprints, members),
            **_packed("id", [self._text("id", document) for document in documents]),
            **_packed("origin", [self._text("origin", document) for document in documents]),
            name_fingerprints=self.name_fingerprints[names],
            name_documents=numbers[self.name_documents[names]],
            coverages=self.coverages[kept],
        )

    def _text(self, kind: str, document: int) -> str:
        start, end = getattr(self, f"{kind}_offsets")[document : document + 2]
        return getattr(self, f"{kind}_bytes")[start:end].tobytes().decode()

    @property
    def arrays(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def save(self, path: epath.PathLike) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, **self.arrays)
        epath.Path(path).parent.mkdir(parents=True, exist_ok=True)
        epath.Path(path).write_bytes(buffer.getvalue())

    @classmethod
    def load(cls, path: epath.PathLike) -> Self:
        try:
            with np.load(io.BytesIO(epath.Path(path).read_bytes()), allow_pickle=False) as stored:
                arrays = {**stored} if "members" in stored else _completed({**stored})
                return cls(**{field.name: arrays[field.name] for field in dataclasses.fields(cls)})
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise RingError(
                f"The catalog {path} is missing or damaged. Restore it, or prepare the data again."
            ) from error


def _held(fingerprints: np.ndarray, members: np.ndarray) -> dict[str, Any]:
    """The units that some member names, sorted."""
    members = members.copy()
    held, firsts, members["unit"] = np.unique(fingerprints[members["unit"]], return_index=True, return_inverse=True)
    return {"unit_fingerprints": held, "unit_documents": members["document"][firsts], "members": members}


def _packed(kind: str, texts: Sequence[str]) -> dict[str, Any]:
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)])
    return {f"{kind}_bytes": np.frombuffer(b"".join(encoded), np.uint8), f"{kind}_offsets": offsets}


def _completed(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Formats 1 and 2 know no locations, and only the first document of a unit."""
    members = np.zeros(len(arrays["unit_documents"]), MEMBER)
    members["unit"] = np.argsort(arrays["unit_documents"], kind="stable")
    members["document"] = arrays["unit_documents"][members["unit"]]
    return arrays | {"members": members} | _packed("origin", [""] * len(arrays["coverages"]))


def title_key(title: str) -> str:
    """Titles are compared without case, and with underscores as spaces, as SQuAD and Wikipedia write them."""
    return " ".join(title.replace("_", " ").casefold().split())


def id_fingerprint(identifier: str) -> bytes:
    return _fingerprint(f"id:{identifier}")


def _title_fingerprint(title: str) -> bytes:
    return _fingerprint(f"title:{title_key(title)}")


def _fingerprint(text: str) -> bytes:
    # A model can spell a lone surrogate in the JSON that it recalls.
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


def _matches(fingerprints: np.ndarray, fingerprint: bytes) -> slice:
    key = np.array(fingerprint, "S16")
    return slice(np.searchsorted(fingerprints, key, "left"), np.searchsorted(fingerprints, key, "right"))
