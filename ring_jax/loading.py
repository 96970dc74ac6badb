"""Opens a run, to ask it questions."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from etils import epath

from ring_jax.answering.memory import Memory
from ring_jax.console import doing, warn
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.data.chat import Chat
from ring_jax.data.directory import Directory
from ring_jax.data.key_table import KeyTable
from ring_jax.data.word_table import WordTable
from ring_jax.errors import RingError, require
from ring_jax.model.decoder import Decoder
from ring_jax.model.merging import on_same_base, router_of
from ring_jax.model.startup import start
from ring_jax.model.weights import load_decoder
from ring_jax.parallel import cluster, hosts
from ring_jax.priming.making import Primers
from ring_jax.ring import Ring
from ring_jax.run import corpora, hub, migrate, sums
from ring_jax.run.base_model import stored_base
from ring_jax.run.checkpoints import Spare, restore_stage
from ring_jax.run.corpora import Store
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import Manifest
from ring_jax.run.primer import Primer
from ring_jax.settings import Settings
from ring_jax.settings.bindings import read_bindings
from ring_jax.settings.hardware import Hardware
from ring_jax.settings.ownership import require_own

T = TypeVar("T")

BASE_STAGE = "base"


def load(
    run: epath.PathLike,
    *,
    stage: str | None = None,
    base: epath.PathLike | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
) -> Ring:
    """Opens a run at its newest checkpoint, read-only.

    Args:
        run: a folder, a bucket's path, or a Hugging Face repository such as "owner/name".
        stage: "cpt", "sft" or "rl" for the model after that stage, or "base" for the model before training.
        base: where the base model is now, if it has moved. It is remembered.
        gin_files: with `gin_params`, may set `Search`, `Hardware` and `judge/Endpoint`.
    """
    return opened(run, stage, base, read_bindings(gin_files, gin_params).changes)


def opened(
    run: epath.PathLike, stage: str | None, base: epath.PathLike | None, changes: dict[str, Any], steady: bool = False
) -> Ring:
    """A `steady` model uses a few fixed shapes, as a server needs."""
    cluster.join(Settings.from_dict(changes).hardware.host_timeout)
    with hosts.together():
        folder = hub.located(run)
    manifest = folder.manifest
    # The hardware that trained the run says nothing about this one.
    settings = dataclasses.replace(Settings.from_dict(manifest.settings), hardware=Hardware(), judge=None)
    if stage and stage.lower() == BASE_STAGE:  # It has nothing but general replies to give.
        settings = settings.updated({"search": {"decline": False}})
    settings = settings.updated({name: changes[name] for name in ("search", "hardware", "judge") if name in changes})

    require_own(settings, ["search"])
    stage = stage.lower() if stage else None
    _latest(folder, lambda now: _require_whole(folder, now, stage))
    if manifest.pending:
        warn(f"New experts for {manifest.pending['name']} have not finished training, and are left out.")

    with hosts.together():
        found = stored_base(folder, base)
    placement, chat = start(settings, found.architecture), Chat(found)
    execution = dataclasses.replace(placement.execution, steady=steady)
    model = load_decoder(found, settings.experts, execution, untrained=stage == BASE_STAGE)
    return _latest(folder, lambda now: _ring(folder, now, stage, settings, model, chat, placement.decode_batch))


def reloaded(ring: Ring, stage: str | None = None) -> Ring:
    """The run as it is now, over the base weights that are already loaded."""
    manifest, library = ring.folder.manifest, ring.library
    require(
        (manifest.base, manifest.settings) == (ring.manifest.base, ring.manifest.settings),
        f"{ring.folder.root} now holds another run, which must be loaded afresh.",
    )
    given = stage, ring.settings, library.base, library.chat, library.batch
    return _latest(ring.folder, lambda now: _ring(ring.folder, now, *given))


def _latest(folder: RunFolder, read: Callable[[Manifest], T]) -> T:
    """A writer deletes the files that its new manifest does not name, perhaps while they are being read."""
    while True:
        manifest = folder.manifest
        try:
            return read(manifest)
        except (RingError, OSError):
            if jax.process_count() > 1 or folder.manifest == manifest:
                raise


@doing("loading the run")
def _ring(
    folder: RunFolder, manifest: Manifest, stage: str | None, settings: Settings, model: Decoder, chat: Chat, batch: int
) -> Ring:
    if stage == BASE_STAGE:
        untrained = Memory(
            model, chat, corpora.catalogs(folder, manifest), corpora.shape_of(manifest, manifest.corpora), batch
        )
        return Ring(folder, manifest, BASE_STAGE, settings, (untrained,), ("untrained",) * settings.experts.count)
    stores = corpora.stores(folder, manifest)
    stages, memories = zip(*memories_of(folder, manifest, stores, model, chat, batch, stage), strict=True)
    names = [[", ".join(store.names)] * one.model.experts.count for store, one in zip(stores, memories, strict=True)]
    return Ring(folder, manifest, stages[0], settings, memories, tuple(name for some in names for name in some))


def _require_whole(folder: RunFolder, manifest: Manifest, stage: str | None) -> None:
    """Before the base model is loaded, which takes a while."""
    sums.verify(folder.root, manifest.sums)
    for store in corpora.stores(folder, manifest):
        _require_saved(store.folder, stage)


def _require_saved(folder: RunFolder, stage: str | None) -> None:
    manifest, saved = folder.manifest, folder.saved_stages()
    require(stage or saved, f"{folder.root} has no checkpoint yet. Run the same `ring train` command to go on with it.")
    require(
        stage in (None, BASE_STAGE, *saved),
        f"{folder.root} has no stage {stage!r}. It has: {', '.join([BASE_STAGE, *saved])}.",
    )
    if not stage and (last := manifest.all_stages[-1]) != saved[-1]:
        # Where no checkpoint is named, one that was lost cannot be told from one that is yet to come.
        require(
            manifest.checkpoints or not folder.progress(saved[-1])["finished"],
            f"{folder.root} has no checkpoint of {last.upper()}. Repeat its `ring train` command, restore it from a "
            f"copy, or give --stage {saved[-1]}.",
        )
        warn(f"Training has not reached {last.upper()}. This is the model from {saved[-1].upper()}.")


def memories_of(
    folder: RunFolder,
    manifest: Manifest,
    stores: Sequence[Store],
    model: Decoder,
    chat: Chat,
    batch: int,
    stage: str | None = None,
) -> Iterator[tuple[str, Memory]]:
    """Each store's experts over `model`'s frozen weights, with the stage that they are from."""
    catalogs, first = corpora.catalogs(folder, manifest), corpora.stores(folder, manifest)[0]
    for store in stores:
        settings = Settings.from_dict(store.folder.manifest.settings)
        own = on_same_base(model, settings.experts)
        directory = store.directory
        own.address_table = directory.address_table(own.arch, own.execution.mesh) if directory else None
        primer = _primer(folder, store, settings, own, chat) if directory else None
        own.adapter, own.encoder = (primer.adapter(own), primer.encoder(own)) if primer else (None, None)
        name, progress, spare = restore_stage(store.folder, stage, own)
        own, index, table, heads = own.bare(), own.address_table, None, (own.encoder, own.adapter)
        if not progress["finished"]:
            warn(f"{name.upper()} has not finished. This is its checkpoint at step {progress['step']}.")
        if directory and index:
            held = [catalogs.by_name[corpus] for corpus in store.names]
            directory, index = migrate.in_use_alone(own, directory, index, store.update, held)
            table = key_table_of(store, directory, spare)
        # Only the first experts, and those with no routers, can do without shared rows.
        has_rows = store.rows_file.exists() or (store != first and own.experts.gated)
        rows = store.shared_rows(router_of(own).knowledge_rows.shape) if has_rows and own.experts.gated else None
        shape = corpora.shape_of(manifest, store.names)
        yield name, Memory(own, chat, catalogs, shape, batch, index, directory, rows, table, primer, *heads)


def _primer(folder: RunFolder, store: Store, settings: Settings, model: Decoder, chat: Chat) -> Primer:
    """A store that has none of its own gets the usual one."""
    if Primer.exists(store.folder.primer):
        return Primer.load(store.folder.primer)
    return Primers(stored_base(folder, None), model, chat, settings).for_a_run(None)


def key_table_of(store: Store, directory: Directory, spare: Spare) -> KeyTable:
    """Until CPT has finished, a run has no keys, and its words are listed from its data."""
    if store.folder.keys_file.exists():
        table = KeyTable.load(store.folder.keys_file)
        return table.shifted(hosts.to_numpy(spare["key_shifts"])) if "key_shifts" in spare else table
    if "finder" in spare and store.directory:
        return KeyTable.of(migrate.Sketch.of(spare["finder"], store.directory, store.update_file, directory))
    return KeyTable.of(WordTable.of(Prepared(store.folder.prepared).units))
