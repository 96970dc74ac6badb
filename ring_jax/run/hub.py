"""Finds a run that is only to be read: in a folder, in a bucket, or in a Hugging Face repository."""

import os
import re
from collections.abc import Iterator

import huggingface_hub
from etils import epath

from ring_jax.console import say
from ring_jax.errors import RingError
from ring_jax.files.downloads import cause_of, snapshot
from ring_jax.run import corpora
from ring_jax.run.folder import RunFolder

_REPOSITORY = re.compile(r"(?P<scheme>hf://)?(?P<name>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?:@(?P<revision>.+))?", re.ASCII)


def located(run: epath.PathLike) -> RunFolder:
    """OWNER/NAME is a repository unless there is a folder OWNER. After hf:// it always is. @REVISION may follow."""
    if not (named := _repository(run)):
        return RunFolder.at(run)
    say(f"Fetching the run {named['name']} from the Hugging Face Hub.")
    try:  # The manifest comes first, so that nothing large is fetched from a repository that holds no run.
        manifest = huggingface_hub.hf_hub_download(named["name"], "run.json", revision=named["revision"])
        folder, commit = RunFolder.at(epath.Path(manifest).parent), epath.Path(manifest).parent.name
        snapshot(named["name"], commit, [*folder.manifest.sums] or ["corpora/*", "added/*"])
        snapshot(named["name"], commit, [*_checkpoint_patterns(folder)])
        return folder
    except RingError:
        raise
    except Exception as error:  # A transfer that breaks off raises its own library's errors.
        raise RingError(
            f"There is no folder {run}, and no such run could be fetched from the Hugging Face Hub "
            f"({cause_of(error)}). Check the name and the revision, and log in if it is private."
        ) from None


def _checkpoint_patterns(run: RunFolder) -> Iterator[str]:
    """A repository keeps the files of earlier uploads, unless it was told to delete them."""
    for store in corpora.stores(run, run.manifest):
        prefix, named = store.folder.root.relative_to(run.root) / "checkpoints", store.folder.named
        yield from (
            str(prefix / stage / str(one["step"]) / file) for stage, one in named.items() for file in one["files"]
        )
        if not named:
            yield str(prefix / "*")


def is_fetched(run: epath.PathLike) -> bool:
    return _repository(run) is not None


def _repository(run: epath.PathLike) -> re.Match[str] | None:
    named = _REPOSITORY.fullmatch(os.fspath(run))
    return named if named and (named["scheme"] or not os.path.lexists(named["owner"])) else None
