"""What new experts take over from earlier ones, without the files that those were trained from."""

from collections.abc import Callable, Sequence

import numpy as np

from ring_jax.console import say, warn
from ring_jax.corpus.records import Instruction, Question, Unit
from ring_jax.corpus.store.catalog import Catalog, fingerprint_array, unit_fingerprint
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.corpus.store.shards import Records, is_written
from ring_jax.errors import require
from ring_jax.run.corpora import Store
from ring_jax.search.memory import Memory
from ring_jax.search.rehearsal import recited, rehearse

_MOST_REPLAYED = 10_000


def replayed(memory: Memory, store: Store, seed: int) -> list[Unit]:
    say(f"Reciting {', '.join(store.names)}, to replay them.")
    units = rehearse(memory, _MOST_REPLAYED if memory.index is None else memory.shape.units, seed)
    say(f"Replaying {len(units):,} of their {memory.shape.units:,} units.")
    if memory.index is not None and (lost := memory.shape.units - len(units)) > 0:
        warn(f"{lost:,} units are not recited word for word, and will be lost. Leave out --into to keep them.")
    return units


def remaining(store: Store, catalogs: Sequence[Catalog], load: Callable[[], Memory]) -> list[Unit]:
    """Every unit that the catalogs name: from the prepared data, or else as the memory recites it."""
    data = prepared(store)
    units = [unit for unit in (data.units if data else ()) if _is_held(unit, catalogs)]
    wanted = len(np.unique(np.concatenate([catalog.unit_fingerprints for catalog in catalogs])))
    if len(units) < wanted and (memory := load()).directory is not None:
        say(f"Reciting the {wanted - len(units):,} units that the run has no text of.")
        known = fingerprint_array(map(unit_fingerprint, units))
        units += recited(memory, np.flatnonzero(~np.isin(memory.directory.fingerprints, known)))
    require(
        len(units) >= wanted,
        f"{wanted - len(units):,} units of {', '.join(store.names)} cannot be recovered from the run, and would be "
        "lost. Train from the documents themselves, with: ring update RUN --corpus PATH --erase",
    )
    return units


def questions(store: Store, catalogs: Sequence[Catalog]) -> list[Question]:
    """The training questions on units that remain."""
    if not (data := prepared(store)):
        return []
    kept = (one for one in (*data.train, *data.validation) if _is_held(data.units[one.unit], catalogs))
    return [Question(one.question, (one.answer,), None, one.reference) for one in kept]


def general(store: Store) -> list[Instruction]:
    answered = store.folder.data / "general"
    return [*Records(answered, Instruction)] if is_written(answered) else []


def prepared(store: Store) -> Prepared | None:
    return Prepared(store.folder.prepared) if (store.folder.prepared / "report.json").exists() else None


def _is_held(unit: Unit, catalogs: Sequence[Catalog]) -> bool:
    return any(catalog.source(unit) is not None for catalog in catalogs)
