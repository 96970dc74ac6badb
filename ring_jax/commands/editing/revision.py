"""Changes which units a store holds. It is written again beside the old one, and one atomic write puts it to use.

Whatever is left out then goes with the old folder: its text, its addresses, its key, its words and its tokens.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from ring_jax import recipes
from ring_jax.answering.memory import Memory
from ring_jax.commands.editing import replay
from ring_jax.console import counted, doing
from ring_jax.corpus.records import Unit
from ring_jax.corpus.store.catalog import Catalog
from ring_jax.corpus.store.catalogs import MAIN
from ring_jax.corpus.store.shards import write_records
from ring_jax.data.chat import Chat
from ring_jax.data.directory import Directory, unit_tokens
from ring_jax.data.key_table import KeyTable
from ring_jax.data.word_table import WordTable
from ring_jax.errors import require
from ring_jax.loading import memories_of
from ring_jax.model.base import Base
from ring_jax.model.decoder import Decoder
from ring_jax.model.merging import experts_of, on_same_base
from ring_jax.model.startup import start
from ring_jax.model.weights import abstract_decoder, load_decoder
from ring_jax.parallel import hosts
from ring_jax.parallel.devices import Placement
from ring_jax.priming.making import Primers
from ring_jax.run import corpora, migrate, updates
from ring_jax.run.checkpoints import CheckpointWriter, Held, Spare, restore_stage
from ring_jax.run.corpora import Store
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import Manifest, today
from ring_jax.run.primer import Primer
from ring_jax.run.updates import Update
from ring_jax.settings import Settings
from ring_jax.settings.data import Teacher
from ring_jax.training import preparing
from ring_jax.training.embedder import Encoder
from ring_jax.training.events import copy_scalars
from ring_jax.training.keys import embedder_for, key_table


def require_finished(folder: RunFolder, store: Store) -> None:
    require(
        store.has_finished(store.folder.manifest.stages),
        f"{folder.root} has not finished training, or has lost a checkpoint. Finish it with `ring train`.",
    )


def settings_of(store: Store, changes: Mapping[str, Any]) -> Settings:
    """Those that its corpus was given, for training it again."""
    manifest = store.folder.manifest
    asked = recipes.as_asked(manifest)
    settings = recipes.kept(asked.updated(changes), manifest)
    require(settings.experts == asked.experts, "The Experts settings are fixed by the run.")
    return settings


@dataclasses.dataclass(frozen=True)
class Replacement:
    """Experts that have been trained again, in a run of their own, to stand in for some of a store's."""

    replaced: tuple[int, ...]
    folder: RunFolder | None
    """None if the replaced ones have no unit left."""


@dataclasses.dataclass(frozen=True)
class Revision:
    """Of one store. Its caller holds the run's lease."""

    folder: RunFolder
    manifest: Manifest
    store: Store
    base: Base
    settings: Settings

    @classmethod
    def of(cls, folder: RunFolder, manifest: Manifest, name: str, base: Base, changes: Mapping[str, Any]) -> Self:
        store = corpora.store_of(folder, manifest, name)
        require_finished(folder, store)
        return cls(folder, manifest, store, base, settings_of(store, changes))

    @property
    def entry(self) -> dict[str, Any]:
        """Corpora that share a store say the same of its experts."""
        return self.manifest.corpora[self.store.names[0]]

    @functools.cached_property
    def catalogs(self) -> dict[str, Catalog]:
        by_name = corpora.catalogs(self.folder, self.manifest).by_name
        return {name: by_name[name] for name in self.store.names}

    @functools.cached_property
    def trained(self) -> Settings:
        """The settings, with the recipe and the experts that the store has."""
        experts = Settings.from_dict(self.store.folder.manifest.settings).experts
        return dataclasses.replace(recipes.resolved(self.settings), experts=experts)

    @functools.cached_property
    def chat(self) -> Chat:
        return Chat(self.base)

    @functools.cached_property
    def placement(self) -> Placement:
        return start(self.trained, self.base.architecture)

    @functools.cached_property
    def _bare(self) -> Decoder:
        return load_decoder(self.base, self.trained.experts, self.placement.execution, untrained=False)

    def memory(self) -> Memory:
        given = self._bare, self.chat, self.placement.decode_batch
        return next(memories_of(self.folder, self.manifest, [self.store], *given))[1]

    @property
    def directory(self) -> Directory | None:
        """Of all the units that the store has rows for."""
        directory, update = self.store.directory, self.store.update
        return directory.joined(update.directory) if directory and update else directory

    def scratch(self, *work: Any) -> epath.Path:
        """A folder that is named after all that the work depends on, so that only the same work resumes from it.

        Any other unfinished work is deleted.
        """
        spelled = json.dumps([self.manifest.corpora, self.settings.experiment(), work]).encode()
        folder = self.folder.root / "updates" / str(int(hashlib.sha256(spelled).hexdigest()[:12], 16))
        hosts.on_primary(lambda: corpora.sweep(self.folder, sparing=[folder]))
        return folder

    def written(
        self,
        units: Mapping[bytes, Unit],
        changed: Mapping[str, Catalog],
        added: Update | None = None,
        replacement: Replacement | None = None,
        retaught: RunFolder | None = None,
    ) -> Manifest:
        """Writes the new store, and returns the manifest that would put it to use.

        Args:
            units: the text of what it is to hold, by fingerprint, as far as that is known.
            changed: the new catalogs of some of its corpora.
            retaught: a run on the same units, whose keys, SFT and RL are to stand in for the store's own.
        """
        key, catalogs = f"r{self.manifest.revisions + 1}", self.catalogs | dict(changed)
        new = corpora.store_at(self.folder, key, self.store.names)
        hosts.on_primary(lambda: new.folder.root.rmtree() if new.folder.root.exists() else None)
        with doing("writing the revised run"):
            count = self._write_checkpoints(new.folder, [*catalogs.values()], units, added, replacement, retaught)
            hosts.on_primary(lambda: self._write_the_rest(new, catalogs, units, count))

        of_the_experts = {"experts": key, "place": corpora.place_of(self.entry)}
        of_the_experts |= {"withheld": 0, "holders": []} if replacement else self._withheld([*catalogs.values()])
        is_untaught = self.store.is_untaught(self.entry) and not retaught
        of_the_experts["untaught"], entries = is_untaught, dict(self.manifest.corpora)
        for name in self.store.names:
            entries[name] = {field: x for field, x in entries[name].items() if field not in migrate.RETIRED_FIELDS}
            entries[name] |= of_the_experts
        for number, (name, catalog) in enumerate(changed.items()):
            own, held = f"r{self.manifest.revisions + 1 + number}", len(catalog.unit_fingerprints)
            hosts.on_primary(functools.partial(catalog.save, corpora.catalog_file(self.folder, own)))
            entries[name] |= {"catalog": own, "revised": today(), "request": None}
            entries[name]["counts"] = entries[name]["counts"] | {"documents": len(catalog.ids), "units": held}
            entries[name]["shape"] = entries[name]["shape"] | {"units": held}
        revisions = self.manifest.revisions + max(len(changed), 1)
        return dataclasses.replace(self.manifest, corpora=entries, revisions=revisions)

    def _withheld(self, catalogs: list[Catalog]) -> dict[str, Any]:
        """How many removed units the experts hold, and which experts."""
        entry, directory, every = self.entry, self.directory, range(1, 1 + self.trained.experts.count)
        if directory is None:
            before = np.concatenate([catalog.unit_fingerprints for catalog in self.catalogs.values()])
            withheld = entry.get("withheld", 0) + int(np.sum(~updates.in_use(before, catalogs)))
            return {"withheld": withheld, "holders": [*every] if withheld else []}
        earlier = entry.get("residue" if entry.get("unswept") else "withheld", 0)
        removed = directory.in_expert & ~updates.in_use(directory.fingerprints, catalogs)
        holders = {*entry.get("holders", every if earlier else ()), *directory.experts[removed].tolist()}
        return {"withheld": earlier + int(removed.sum()), "holders": sorted(holders)}

    def _write_checkpoints(
        self,
        target: RunFolder,
        catalogs: list[Catalog],
        units: Mapping[bytes, Unit],
        added: Update | None,
        replacement: Replacement | None,
        retaught: RunFolder | None,
    ) -> int:
        """Each stage's, and the directory. Returns the number of experts."""
        old, count = self.store.folder, self.trained.experts.count
        kept = [expert for expert in range(1, 1 + count) if not replacement or expert not in replacement.replaced]
        fresh = self._restored(replacement.folder, "cpt")[0] if replacement and replacement.folder else None
        parts = [*filter(None, (self.store.update, added))]
        if replacement and replacement.folder and fresh and fresh.address_table:
            own = Directory.load(replacement.folder.directory_file)
            parts.append(Update.of(dataclasses.replace(own, experts=own.experts + count), fresh.address_table))
        more = functools.reduce(Update.joined, parts) if parts else None
        chosen = kept + [count + 1 + expert for expert in range(fresh.experts.count if fresh else 0)]

        if (whole := self.store.directory) is not None:
            whole = whole.joined(more.directory) if more else whole
            recited_as = _rows_by_catalog(whole, catalogs)
            directory = updates.opened(whole.keeping(recited_as), catalogs).spelling(self._tokens(units))
            directory = dataclasses.replace(directory, experts=1 + np.searchsorted(chosen, directory.experts))
            hosts.on_primary(lambda: directory.save(target.directory_file))
        shifts = None
        for stage in old.finished_stages():
            source = retaught if retaught and stage != "cpt" else old
            (model, spare), held = self._restored(source, stage), Held.by(source.last_checkpoint(stage))
            shifts = spare.get("key_shifts") if source == (retaught or old) else None
            if whole is not None and model.address_table is not None and source == old:
                model.address_table = updates.gathered(model, directory, whole, model.address_table, more, recited_as)
            if replacement and source == old:
                _keep_experts(model, fresh, np.array(chosen) - 1)
            with contextlib.closing(CheckpointWriter(target.checkpoints(stage), held)) as writer:
                heads: Spare = {name: spare[name] for name in ("gates", "adapter") if name in (held.names or ())}
                writer.save(model, _progress(source, stage, catalogs), heads)
        if whole is not None:
            primer, table = self._found_by(retaught or old, shifts, directory, units)
            hosts.on_primary(lambda: primer.save(target.primer))
            hosts.on_primary(lambda: table.save(target.keys_file))
        return len(chosen)

    def _found_by(
        self, source: RunFolder, shifts: jax.Array | None, directory: Directory, units: Mapping[bytes, Unit]
    ) -> tuple[Primer, KeyTable]:
        """A unit keeps the key that it has in `source`, as trained. Any other gets the embedder's."""
        known, table = directory.fingerprints[:0], None
        if source.keys_file.exists():
            primer, table = Primer.load(source.primer), KeyTable.load(source.keys_file)
            table = table if shifts is None else table.shifted(hosts.to_numpy(shifts))
            known = Directory.load(source.directory_file).fingerprints
        else:
            primers = Primers(self.base, self._bare, self.chat, self.trained)
            primer = primers.for_a_run(embedder_for(self.trained.addressing, [*units.values()]))
        new = directory.fingerprints[~np.isin(directory.fingerprints, known)]
        if table is None or len(new):
            embedder = Encoder.load(primer.embedder, self.placement.execution.mesh) if primer.embedder else None
            more = key_table([units.get(mark, Unit("", "")) for mark in new.view("V16").tolist()], embedder)
        else:
            more = KeyTable.of(WordTable.of([]), table.keys[:0])
        rows = _last_places(np.concatenate([known, new]), directory.fingerprints)
        return primer, table.revised(more, rows) if table else more

    def _restored(self, folder: RunFolder, stage: str) -> tuple[Decoder, Spare]:
        """What was learned, over the base weights."""
        experts = Settings.from_dict(folder.manifest.settings).experts
        model = on_same_base(self._bare, experts)
        if self.store.directory is not None:
            model.address_table = Directory.load(folder.directory_file).address_table(model.arch, model.execution.mesh)
        return model, restore_stage(folder, stage, model)[2]

    def _tokens(self, units: Mapping[bytes, Unit]) -> np.ndarray:
        used = set[int]()
        for unit in counted(units.values(), "listing the corpus's tokens", "units"):
            used.update(unit_tokens(self.chat, unit))
        return np.fromiter(used, np.int32)

    def _write_the_rest(
        self, new: Store, catalogs: Mapping[str, Catalog], units: Mapping[bytes, Unit], experts: int
    ) -> None:
        old, own = self.store, self.store.folder.manifest
        entry = own.corpora.get(MAIN, self.entry)
        entry = {name: entry[name] for name in ("checksum", "counts", "shape", "added")}
        if earlier := replay.prepared(old):  # A run that came without its text gets none.
            carried = preparing.Carried(replay.documents(catalogs, units), replay.questions(old, [*catalogs.values()]))
            base = self.base if earlier.report["lengths"]["unit"] == "tokens" else None
            settings = dataclasses.replace(self.settings, teacher=Teacher())
            data = preparing.prepare(None, new.folder.data, base=base, settings=settings, carried=carried)
            data.catalog.save(new.folder.catalog_file)
            entry |= {"checksum": data.report["checksum"], "counts": data.report["counts"]}
            entry["shape"] = entry["shape"] | {"units": len(data.units)}
        if general := replay.general(old):
            write_records(new.folder.data / "general", general)
        if old.rows_file.exists():
            new.rows_file.write_bytes(old.rows_file.read_bytes())
        copy_scalars(old.folder.logs, new.folder.logs)
        manifest = Manifest(
            base=own.base,
            inputs=own.inputs,
            asked=own.asked,
            settings=own.settings | {"experts": own.settings["experts"] | {"count": experts}},
            corpora={MAIN: entry | {"experts": MAIN, "catalog": MAIN}},
            data=None,
            stages=own.stages,
        )
        new.folder.naming(manifest).write(new.folder.manifest_file)


def _progress(folder: RunFolder, stage: str, catalogs: list[Catalog]) -> dict[str, Any]:
    """A document that is gone is no longer named among those with errors."""
    progress = folder.progress(stage)
    if report := progress.get("report"):
        ids = {name for catalog in catalogs for name in catalog.ids}
        report["documents_with_errors"] = [name for name in report["documents_with_errors"] if name in ids]
        wrong = report["units"] - report["recited"] if report["documents_with_errors"] else 0
        report["units"] = len(np.unique(np.concatenate([catalog.unit_fingerprints for catalog in catalogs])))
        report["recited"] = report["units"] - wrong
    return progress


def _rows_by_catalog(whole: Directory, catalogs: list[Catalog]) -> np.ndarray:
    """For each of the catalogs' units, in the order of the documents, its last number in `whole`."""
    wanted = np.concatenate([catalog.in_order for catalog in catalogs])
    wanted = wanted[np.sort(np.unique(wanted, return_index=True)[1])]
    return _last_places(whole.fingerprints, wanted[np.isin(wanted, whole.fingerprints)])


def _last_places(fingerprints: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    order = np.argsort(fingerprints, kind="stable")
    return order[np.searchsorted(fingerprints[order], wanted, "right") - 1]


def _keep_experts(model: Decoder, fresh: Decoder | None, chosen: np.ndarray) -> None:
    """Leaves the model these memories, which are numbered through its own and then the fresh ones."""
    experts = dataclasses.replace(model.experts, count=len(chosen))
    target = experts_of(abstract_decoder(model.arch, experts, model.execution))
    for name in ("memory_up", "memory_down"):
        stacks = [getattr(experts_of(one), name)[...] for one in (model, fresh) if one is not None]
        like = getattr(target, name).get_value()
        take = jax.jit(lambda stacks: jnp.concatenate(stacks, axis=1)[:, chosen], out_shardings=like.sharding)
        getattr(target, name).set_raw_value(take(stacks))
    model.experts, model.upper.experts = experts, target
