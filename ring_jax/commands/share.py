"""`ring share`: a copy of a run that is fit to upload."""

import dataclasses
import json
import pathlib
from collections.abc import Iterator, Sequence

from etils import epath

from ring_jax.commands import card
from ring_jax.commands.editing import erasing
from ring_jax.commands.editing.revision import require_finished
from ring_jax.console import counted, never_silent, warn
from ring_jax.corpus.store import forgotten
from ring_jax.errors import require
from ring_jax.files.new_folder import new_folder, require_empty, require_writable
from ring_jax.files.storage import copy_file, explaining_a_full_disk
from ring_jax.run import checkpoints, corpora, hub
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import Manifest
from ring_jax.settings.bindings import read_bindings

_CARD = """\
{opening}
```sh
ring ask OWNER/NAME "a question"{base_flag}    # OWNER/NAME is this repository, or a folder.
ring serve OWNER/NAME{base_flag}
```

Anyone with these files can make the model recite the documents. The base model's licence applies, and so do theirs.
"""


@explaining_a_full_disk()
@never_silent()
def share(
    run: epath.PathLike,
    out: epath.PathLike,
    *,
    base: epath.PathLike | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
) -> None:
    """Writes all that answering needs to the new folder `out`, with a model card.

    It leaves out the corpus's text, logs, optimiser state, unfinished work, endpoints and this machine's paths.
    Experts that hold removed text are first trained again, which is all that the other arguments are for.
    """
    require_empty(out)
    require_writable(out)
    erasing.before_copying(run, base, read_bindings(gin_files, gin_params))
    folder = hub.located(run)
    manifest = folder.manifest
    require(not erasing.to_erase(folder, manifest), f"{run} has just been changed by another command. Try again.")
    corpora.catalogs(folder, manifest)
    stores = corpora.stores(folder, manifest)
    for store in stores:
        for stage in store.folder.named:
            checkpoints.verify(store.folder, stage)
        require_finished(folder, store)
        for stage in {*store.folder.manifest.all_stages} - store.folder.named.keys():
            checkpoints.verify(store.folder, stage)
    if manifest.base["revision"] is None:
        warn(f"The base model is at {manifest.base['name']}, so others must give their own copy of it as --base.")
    with new_folder(out, last="run.json") as written:
        copy = RunFolder(epath.Path(written))
        learned = [file for store in stores for file in _checkpoint_files(store.folder)]
        for file in counted([*learned, *corpora.files_to_answer(folder, manifest)], "copying the run", "files"):
            target = copy.root / file.relative_to(folder.root)
            target.parent.mkdir(parents=True, exist_ok=True)
            if file.name == "run.json":
                RunFolder(target.parent).naming(_public(Manifest.read(file))).write(target)
            elif file.name == "primer.json":
                target.write_text(json.dumps(_with_no_path(json.loads(file.read_text()))))
            elif file.name == "commit_success.txt":  # It marks a whole checkpoint in a bucket, and names its path.
                target.write_text("Written.\n")
            else:
                copy_file(file, target)
        corpora.summed(copy, copy.naming(_public(manifest))).write(copy.manifest_file)
        (written / "README.md").write_text(_card(_public(manifest)), encoding="utf-8")


def _checkpoint_files(folder: RunFolder) -> Iterator[epath.Path]:
    """A finished stage's last checkpoint has no optimiser state."""
    for stage, named in folder.naming(folder.manifest).checkpoints.items():
        yield from (folder.checkpoints(stage) / str(named["step"]) / name for name in named["files"])


def _with_no_path(fields: dict) -> dict:
    """An embedder that is a folder keeps only its name."""
    if (name := fields["embedder"]) and (name.startswith(("/", "~", ".", "gs:")) or pathlib.Path(name).exists()):
        return fields | {"embedder": f"/{pathlib.PurePath(name).name}"}
    return fields


def _public(manifest: Manifest) -> Manifest:
    def without_endpoints(settings: dict) -> dict:
        if "embedder" in settings["addressing"]:
            settings = settings | {"addressing": _with_no_path(settings["addressing"])}
        return settings | {"judge": None} | ({"teacher": {"endpoint": None}} if settings["teacher"]["endpoint"] else {})

    name = manifest.base["name"] if manifest.base["revision"] else f"/{pathlib.PurePath(manifest.base['name']).name}"
    return dataclasses.replace(
        manifest,
        base=manifest.base | {"name": name},
        asked=without_endpoints(manifest.asked),
        settings=without_endpoints(manifest.settings),
        data=None,
        pending=None,
        sums={},
        checkpoints={},
        corpora={
            name: corpus | {"forgotten": [*map(forgotten.without_passages, corpus.get("forgotten", ()))]}
            for name, corpus in manifest.corpora.items()
        },
    )


def _card(manifest: Manifest) -> str:
    base_flag = " --base MODEL" if manifest.base["revision"] is None else ""
    return _CARD.format(opening=card.opening(manifest, manifest.corpora, "ring-jax"), base_flag=base_flag)
