"""What new experts take over from earlier ones, without the files that those were trained from."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from ring_jax.answering.memory import Memory
from ring_jax.answering.rehearsal import recited, rehearse
from ring_jax.console import counted, say, warn
from ring_jax.corpus.records import Instruction, Precut, Question, Unit
from ring_jax.corpus.store.catalog import Catalog, fingerprint_array, unit_fingerprint
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.corpus.store.shards import DamagedFile, Records, is_written
from ring_jax.errors import require
from ring_jax.run.corpora import Store

_MOST_REPLAYED = 10_000


def replayed(memory: Memory, store: Store, seed: int) -> list[Unit]:
    say(f"Reciting {', '.join(store.names)}, to replay them.")
    units = rehearse(memory, _MOST_REPLAYED if memory.address_table is None else memory.shape.units, seed)
    say(f"Replaying {len(units):,} of their {memory.shape.units:,} units.")
    if memory.address_table is not None and (lost := memory.shape.units - len(units)) > 0:
        warn(f"{lost:,} units are not recited word for word, and will be lost. Leave out --into to keep them.")
    return units


def texts(
    store: Store, catalogs: Sequence[Catalog], load: Callable[[], Memory], known: Iterable[Unit] = ()
) -> dict[bytes, Unit]:
    """The units that the catalogs name, by fingerprint: those that are `known` or in the prepared data, and any others
    that the memory recites word for word."""
    wanted, data = _fingerprints(catalogs), prepared(store)
    stored = counted(data.units, "reading the run's data", "units") if data else ()
    units = {mark: unit for unit in itertools.chain(stored, known) if (mark := unit_fingerprint(unit)) in wanted}
    if len(units) < len(wanted) and store.directory is not None:
        memory = load()
        assert memory.directory is not None
        say(f"Reciting the {len(wanted) - len(units):,} units that the run has no text of.")
        lacking = np.isin(memory.directory.fingerprints, fingerprint_array(wanted - units.keys()))
        units |= {unit_fingerprint(unit): unit for unit in recited(memory, np.flatnonzero(lacking))}
    return units


def _fingerprints(catalogs: Sequence[Catalog]) -> set[bytes]:
    return {mark for catalog in catalogs for mark in catalog.unit_fingerprints.view("V16").tolist()}


def require_all(store: Store, wanted: Iterable[bytes], units: Mapping[bytes, Unit]) -> None:
    lost = len(set(wanted) - units.keys())
    require(
        not lost,
        f"{lost:,} units of {', '.join(store.names)} cannot be recovered from the run, and would be lost. "
        "Train from the documents themselves, with: ring update RUN --corpus PATH --erase",
    )


def remaining(store: Store, catalogs: Sequence[Catalog], load: Callable[[], Memory]) -> dict[bytes, Unit]:
    """The same as `texts`, where no unit may be missing."""
    units = texts(store, catalogs, load)
    require_all(store, _fingerprints(catalogs), units)
    return units


def documents(catalogs: Mapping[str, Catalog], units: Mapping[bytes, Unit]) -> list[Precut]:
    """Of the corpora that share a store, whose ids are told apart if there are several."""
    prefixes = {name: f"{name}:" if len(catalogs) > 1 else "" for name in catalogs}
    return [document for name, catalog in catalogs.items() for document in catalog.documents(units, prefixes[name])]


def questions(store: Store, catalogs: Sequence[Catalog]) -> list[Question]:
    """The training questions on units that remain."""
    if not (data := prepared(store)):
        return []
    lessons = [*(triple.lesson for triple in (*data.train, *data.validation)), *data.lessons]
    sources = (next(filter(None, (each.source(data.units[one.unit]) for each in catalogs)), None) for one in lessons)
    return [
        Question(
            one.question,
            one.answers,
            source if len(catalogs) == 1 else None,
            one.reference or None,
            (),
            one.history,
            one.standalone,
        )
        for one, source in zip(lessons, sources, strict=True)
        if source is not None
    ]


def general(store: Store) -> list[Instruction]:
    answered = store.folder.data / "general"
    return [*Records(answered, Instruction)] if is_written(answered) else []


def prepared(store: Store) -> Prepared | None:
    if not (store.folder.prepared / "report.json").exists():
        return None
    try:
        return Prepared(store.folder.prepared)
    except DamagedFile as error:
        raise DamagedFile(error.file, f"delete {store.folder.prepared}, which loses the training questions") from None
