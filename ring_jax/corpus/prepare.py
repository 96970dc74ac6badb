"""Documents and questions in, a folder that training reads out."""

import collections
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from ring_jax.corpus.questions import splits
from ring_jax.corpus.questions.alignment import NOT_FOUND, align
from ring_jax.corpus.questions.lessons import is_plain, lessons_of
from ring_jax.corpus.records import Document, Question, Triple, Unit
from ring_jax.corpus.store.catalog import COVERAGES, fingerprint_array, question_fingerprint
from ring_jax.corpus.store.forgotten import Sieve
from ring_jax.corpus.store.ingest import Cutting, ingest
from ring_jax.corpus.store.prepared import FORMAT_VERSION, STORES, Prepared, staged
from ring_jax.corpus.store.shards import Records, RecordWriter, write_records
from ring_jax.corpus.text.units import Measure
from ring_jax.settings.data import DataSettings

__all__ = ["Prepared", "Teacher", "prepare"]

Teacher = Callable[[Sequence[Unit], Sequence[int]], Iterable[Triple]]


def prepare(
    documents: Iterable[Document],
    out: epath.PathLike,
    *,
    questions: Iterable[Question] = (),
    settings: DataSettings = DataSettings(),  # noqa: B008
    measure: Measure | None = None,
    teacher: Teacher | None = None,
    provenance: dict[str, Any] | None = None,
    sieve: Sieve | None = None,
) -> Prepared:
    """Writes prepared data to `out`. What an earlier call wrote there is replaced only once the new data is whole.

    Args:
        measure: the token counts of a batch of texts. Without it, lengths are in characters.
        teacher: given all the units, and the indices of the searchable ones that no user's training question
            covers, it writes triples for those.
        provenance: anything that JSON can hold, to be kept in the report.
    """
    cutting = Cutting.of(settings, measure, sieve or Sieve())
    asked = list(questions)  # First, so that a broken row is reported before the long pass over the corpus.
    plain = [one for one in asked if is_plain(one)]
    others = [one for one in asked if not is_plain(one)]
    rng = np.random.default_rng(settings.seed)
    with staged(epath.Path(out)) as folder:
        shards = folder / "shards"
        inventory = ingest(documents, folder, cutting)
        units, document_of = Records(shards / "units", Unit), inventory.document_of
        held_out_documents = splits.hold_out(len(inventory.ids), settings.held_out_documents, rng)
        held_out = held_out_documents[document_of]

        aligned, dropped = align(plain, units, inventory.units_of)
        lessons = lessons_of(others, units, inventory.units_of)
        dropped += collections.Counter({NOT_FOUND: len(others) - len(lessons)})
        user, searchable = _split_user(aligned, document_of, held_out, settings, rng)
        wanted = searchable & ~user.covered(len(units))
        written = teacher(units, np.flatnonzero(wanted).tolist()) if teacher and wanted.any() else ()
        taught = _split_taught(written, folder / "taught", units, wanted, user, settings, rng)

        both = (user, taught)
        train = write_records(shards / "train", (t for s in both for t in s.select(s.train)))
        validation = write_records(shards / "validation", (t for s in both for t in s.select(s.validation)))
        lessons = [lesson for lesson in lessons if searchable[lesson.unit]]
        write_records(shards / "lessons", lessons)
        indices: dict[str, Any] = {
            "searchable": np.flatnonzero(searchable),
            "held_out": np.flatnonzero(held_out),
            "uncovered": np.flatnonzero(wanted & ~taught.covered(len(units))),
            "document_of": document_of,
        }
        np.savez(shards / "indices.npz", **indices)
        coverage = np.select([wanted, searchable], [COVERAGES.index("probes"), COVERAGES.index("questions")])
        trained_on = np.concatenate([s.questions[s.train | s.validation] for s in both])
        trained_on = np.append(trained_on, fingerprint_array(question_fingerprint(one.question) for one in lessons))
        inventory.catalog(inventory.highest_by_document(coverage), trained_on).save(folder / "catalog.npz")

        report = {
            "format_version": FORMAT_VERSION,
            "counts": {
                "documents": len(inventory.ids),
                "empty_documents": inventory.empty_documents,
                "duplicate_documents": inventory.duplicate_documents,
                "shortened_titles": inventory.shortened_titles,
                "held_out_documents": int(held_out_documents.sum()),
                "units": len(units),
                "duplicate_units": inventory.duplicate_units,
                **{f"{name}_units": len(indices[name]) for name in ("searchable", "held_out", "uncovered")},
                "questions": len(asked),
                "teacher_questions": len(taught.triples),
                "train": train,
                "validation": validation,
                "lessons": len(lessons),
            },
            "dropped_questions": dict((dropped + user.dropped).most_common()),
            "dropped_teacher_questions": dict((+taught.dropped).most_common()),
            "lengths": {
                "unit": "tokens" if measure else "characters",
                "limit": cutting.max_length,
                "longest_unit": inventory.longest_unit,
                "total_unit": inventory.total_unit_length,
                "total_document": inventory.total_document_length,
            },
            "settings": dataclasses.asdict(settings),
            "provenance": provenance or {},
            "checksum": _checksum(shards, indices),
        }
        (folder / "report.json").write_text(json.dumps(report, indent=2) + "\n")
    return Prepared(out)


@dataclasses.dataclass(frozen=True)
class _Split:
    """Triples, with the unit and question fingerprint of each, and masks that say where each goes."""

    triples: Sequence[Triple]
    units: np.ndarray
    questions: np.ndarray
    train: np.ndarray
    validation: np.ndarray
    dropped: collections.Counter[str]

    def select(self, mask: np.ndarray) -> Iterator[Triple]:
        return itertools.compress(self.triples, mask)

    def covered(self, units: int) -> np.ndarray:
        return np.bincount(self.units[self.train], minlength=units) > 0


def _keys(triples: Sequence[Triple]) -> tuple[np.ndarray, np.ndarray]:
    units = np.fromiter((triple.unit for triple in triples), np.int64)
    return units, fingerprint_array(question_fingerprint(triple.question) for triple in triples)


def _split_user(
    aligned: list[Triple],
    document_of: np.ndarray,
    held_out: np.ndarray,
    settings: DataSettings,
    rng: np.random.Generator,
) -> tuple[_Split, np.ndarray]:
    """Also returns the mask of searchable units."""
    triples = [triple for triple in aligned if not held_out[triple.unit]]
    units, questions = _keys(triples)
    by_document = settings.split == "document"
    size = min(splits.share(settings.validation_fraction, len(triples)), settings.max_validation)
    chosen = splits.choose_groups(document_of[units] if by_document else questions, size, rng)
    searchable = ~held_out
    if by_document:
        searchable &= ~np.isin(document_of, document_of[units[chosen]])
    unseen = chosen & ~np.isin(questions, questions[~chosen])
    validation = unseen & (np.cumsum(unseen) <= settings.max_validation)
    dropped = {
        "in a held-out document": len(aligned) - len(triples),
        "also in training": int((chosen & ~unseen).sum()),
        "over max_validation": int((unseen & ~validation).sum()),
    }
    return _Split(triples, units, questions, ~chosen, validation, collections.Counter(dropped)), searchable


def _split_taught(
    written: Iterable[Triple],
    scratch: epath.Path,
    units: Sequence[Unit],
    wanted: np.ndarray,
    user: _Split,
    settings: DataSettings,
    rng: np.random.Generator,
) -> _Split:
    """A teacher may write millions of triples, so they wait on disk in `scratch`."""
    dropped: collections.Counter[str] = collections.Counter()
    validating = set(user.questions[user.validation].view("V16").tolist())
    with RecordWriter(scratch) as writer:
        for triple in written:
            if not (0 <= triple.unit < len(units) and wanted[triple.unit]):
                dropped["not asked for"] += 1
            elif not triple.reference or triple.reference not in units[triple.unit].content:
                dropped[NOT_FOUND] += 1
            elif question_fingerprint(triple.question) in validating:
                dropped["also in validation"] += 1
            else:
                writer.write(triple)
    triples = Records(scratch, Triple)
    indices, questions = _keys(triples)
    _, group_of, sizes = np.unique(questions, return_inverse=True, return_counts=True)
    unique = (sizes[group_of] == 1) & ~np.isin(questions, user.questions)
    room = settings.max_validation - int(user.validation.sum())
    size = min(splits.share(settings.validation_fraction, len(triples)), room)
    validation = splits.choose_spare(indices, unique, size, rng)
    return _Split(triples, indices, questions, ~validation, validation, dropped)


def _checksum(shards: epath.Path, indices: dict[str, np.ndarray]) -> str:
    stores = {name: Records(shards / name, object) for name in STORES}
    parts = [store.checksum for name, store in stores.items() if len(store) or name != "lessons"]
    parts += [hashlib.sha256(values.astype("<i8").tobytes()).hexdigest() for values in indices.values()]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()
