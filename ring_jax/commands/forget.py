"""`ring forget`."""

import dataclasses

from etils import epath

from ring_jax.console import say
from ring_jax.errors import require
from ring_jax.run import corpora, lease
from ring_jax.run.folder import RunFolder


def forget(run: epath.PathLike, *names: str, unfinished: bool = False) -> None:
    """Removes corpora from a run for good: their experts, router rows, fingerprints, prepared data and logs.

    `unfinished` drops the addition that is under way, if any.
    """
    folder = RunFolder.at(run)
    require(names or unfinished, "Name the corpus to forget. `ring info` lists them.")
    folder.manifest  # noqa: B018
    with lease.writing(folder.lease_file):
        corpora.sweep(folder)
        manifest = folder.manifest
        pending = manifest.pending or {}
        held = [name for name in names if name in manifest.corpora or name != pending.get("name")]
        corpora.require_removable(folder, manifest, held)
        kept = {name: corpus for name, corpus in manifest.corpora.items() if name not in names}
        require(kept, f"{folder.root} would hold no corpus, and be the base model again. Delete the folder instead.")
        # Experts that are being trained further hold a copy of the corpus.
        if pending and (unfinished or pending["name"] in names or pending["into"] in names):
            say(f"Dropping the unfinished addition of {pending['name']}.")
            pending = {}
        corpora.commit(folder, dataclasses.replace(manifest, corpora=kept, pending=pending or None))
