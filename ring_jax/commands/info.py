"""`ring info`."""

from typing import Any

from etils import epath

from ring_jax.run import corpora, hub
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import STAGES, changes
from ring_jax.settings import Settings


def info(run: epath.PathLike) -> dict[str, Any]:
    """What a run holds and how far it has come. `stages` and `settings` are those of its first experts."""
    folder = hub.located(run)
    manifest = folder.manifest
    stores = corpora.stores(folder, manifest)
    stages, held, experts = [_stages(store.folder) for store in stores], {}, 0
    for store in stores:
        count = store.folder.manifest.settings["experts"]["count"]
        for name in store.names:
            corpus = manifest.corpora[name]
            held[name] = corpus["counts"] | {
                "recital": store.folder.progress("cpt").get("report"),
                "added": corpus["added"],
                "revised": corpus.get("revised"),
                "withheld": corpus.get("withheld", 0),
                "experts": [*range(experts + 1, experts + count + 1)],
            }
        experts += count
    adding = None
    if manifest.pending:
        unfinished = corpora.store_at(folder, str(manifest.additions)).folder
        stages.append(_stages(unfinished) if unfinished.manifest_file.exists() else {})
        adding = {"name": manifest.pending["name"], "stages": stages[-1]}
    return {
        "run": str(folder.root),
        "format_version": manifest.format_version,
        "base": manifest.base,
        "finished": not adding and all(store.has_finished(manifest.stages) for store in stores),
        "steps_saved": sum(stage["saved"] for some in stages for stage in some.values()),
        "stages": stages[0],
        "corpora": {name: held[name] for name in manifest.corpora},
        "adding": adding,
        "settings": stores[0].folder.manifest.settings,
        "changed": _changed(stores[0].folder.manifest.asked),
    }


def _changed(asked: dict[str, Any]) -> dict[str, Any]:
    """What was bound to something other than today's default. What training filled in is left out."""
    return {name: new for name, _, new in changes(Settings().experiment(), Settings().updated(asked).experiment())}


def _stages(folder: RunFolder) -> dict[str, dict[str, Any]]:
    settings, progress = folder.manifest.settings, {name: folder.progress(name) for name in STAGES}
    repair = {"cpt": settings["addressing"].get("repair_steps") or 0}
    return {
        name: {
            "steps": settings[name]["steps"] + repair.get(name, 0),
            "saved": so_far["step"],
            "finished": so_far["finished"],
        }
        for name, so_far in progress.items()
    }
