"""What a run writes down beside its checkpoints, so that it resumes as it began: its data, manifest and directory."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

from ring_jax.commands.train.experiment import Experiment
from ring_jax.console import say, warn
from ring_jax.corpus.store.catalogs import MAIN
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.data.chat import Chat
from ring_jax.data.directory import Directory
from ring_jax.data.shape import UnitShape
from ring_jax.data.streams import Streams
from ring_jax.errors import RingError, require
from ring_jax.model.decoder import Decoder
from ring_jax.parallel import hosts
from ring_jax.recipes import recipe_of
from ring_jax.run import base_model, corpora, sums
from ring_jax.run.checkpoints import CheckpointWriter, Held, restore_learned
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import STAGES, Manifest, today
from ring_jax.settings import Settings
from ring_jax.training import preparing


def prepared_data(experiment: Experiment, carried: preparing.Carried) -> Prepared:
    folder = experiment.folder

    def make() -> None:
        # Data with no manifest is from a launch that died early, perhaps with other inputs.
        if not (folder.manifest_file.exists() and (folder.data / "report.json").exists()):
            preparing.prepare(
                experiment.corpus,
                folder.data,
                questions=experiment.questions,
                base=experiment.base,
                settings=experiment.settings,
                carried=carried,
            )

    if not experiment.data:
        hosts.on_primary(make)
    data = Prepared(experiment.data or folder.data)
    say(data.summary())
    return data


def directory(
    experiment: Experiment, settings: Settings, data: Prepared, chat: Chat, beside: Directory | None
) -> Directory | None:
    """It is planned once, and stored, since the addresses mean nothing without it."""
    folder, parent = experiment.folder, experiment.parent
    if hosts.on_primary(folder.manifest_file.exists):
        return corpora.store_at(folder, MAIN).directory
    if parent:
        planned = corpora.store_at(parent.folder, MAIN).directory
    else:
        planned = recipe_of(settings).directory(data, chat, settings, experiment.base.architecture)
    if planned is not None:
        planned = planned.following(beside) if beside else planned
        hosts.on_primary(functools.partial(planned.save, folder.directory_file))
    return planned


def unit_shape(folder: RunFolder, measure: Callable[[], UnitShape]) -> UnitShape:
    return UnitShape(
        **hosts.on_primary(lambda: vars(folder.unit_shape if folder.manifest_file.exists() else measure()))
    )


def record(experiment: Experiment, streams: Streams, fill: Callable[[], Settings], gin_text: str) -> dict:
    """Writes the manifest, which fixes the experiment, and returns its settings. `fill` gives a new run's."""
    folder, data, base, parent = experiment.folder, streams.data, experiment.base, experiment.parent
    place_of_data = str(experiment.data) if experiment.data else None
    if folder.manifest_file.exists():
        require(
            folder.manifest.corpora[MAIN]["checksum"] == data.report["checksum"],
            f"The data in {data.folder} is not what {folder.root} was trained on. Restore it, or choose another --out.",
        )
        stages = [name for name in STAGES if name in (*folder.manifest.stages, *experiment.stages)]
        manifest = dataclasses.replace(folder.manifest, stages=stages, data=place_of_data)
        manifest = _with_a_sound_catalog(folder, manifest, data)
    else:
        filled = fill().to_dict()
        if parent:
            require(
                parent.folder.catalog.unit_fingerprints.tobytes() == data.catalog.unit_fingerprints.tobytes(),
                f"{parent.folder.root} memorised other units than these. Branch with its corpus and DataSettings.",
            )
            filled |= {name: parent.folder.manifest.settings[name] for name in parent.inherited}
            filled["addressing"]["repair_steps"] = parent.folder.manifest.settings["addressing"].get("repair_steps")
        corpus = {"checksum": data.report["checksum"], "counts": data.report["counts"], "shape": vars(streams.shape)}
        manifest = Manifest(
            base=base_model.described(base),
            inputs=experiment.inputs,
            asked=experiment.settings.to_dict(),
            settings=filled,
            corpora={MAIN: corpus | {"added": today(), "experts": MAIN, "catalog": MAIN}},
            data=place_of_data,
            stages=list(experiment.stages),
        )
        data.catalog.save(folder.catalog_file)
        (folder.root / "config.gin").write_text(gin_text)
    corpora.summed(folder, manifest).write(folder.manifest_file)
    corpora.catalogs(folder, folder.manifest)  # A run that could not be asked is not called ready.
    more = manifest.settings["addressing"].get("repair_steps") if "cpt" in experiment.stages else 0
    say(
        "Steps: "
        + ", ".join(f"{name.upper()} {manifest.settings[name]['steps']:,}" for name in experiment.stages)
        + "."
        + (f" CPT may take {more:,} more, to mend what it recites wrongly." if more else "")
    )
    return manifest.settings


def _with_a_sound_catalog(folder: RunFolder, manifest: Manifest, data: Prepared) -> Manifest:
    """Until the corpus is revised, the prepared data has a copy."""
    file = folder.catalog_file
    name = str(file.relative_to(folder.root))
    with contextlib.suppress(RingError):
        if manifest.corpora[MAIN]["catalog"] != MAIN or (
            folder.catalog and manifest.sums.get(name) in (None, sums.of(file))
        ):
            return manifest
    warn(f"{file} is missing or damaged. Restoring it from {data.folder}.")
    data.catalog.save(file)
    return dataclasses.replace(manifest, sums={key: value for key, value in manifest.sums.items() if key != name})


def inherit(experiment: Experiment, model: Decoder) -> None:
    """Copies the parent's stages, so that the branch stands alone."""
    parent, folder = experiment.parent, experiment.folder
    finished = folder.finished_stages()
    for name in parent.inherited if parent else ():
        if parent and name not in finished:
            restore_learned(checkpoint := parent.folder.last_checkpoint(name), model)
            with contextlib.closing(CheckpointWriter(folder.checkpoints(name), Held.by(checkpoint))) as writer:
                writer.save(model, parent.folder.progress(name))
