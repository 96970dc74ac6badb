"""Finds a run that is only to be read: in a folder, in a bucket, or in a Hugging Face repository."""

import os
import re

import huggingface_hub
from etils import epath

from ring_jax.console import say
from ring_jax.errors import RingError
from ring_jax.platform.downloads import snapshot
from ring_jax.run.folder import RunFolder

_REPOSITORY = re.compile(r"(?P<scheme>hf://)?(?P<name>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?:@(?P<revision>.+))?", re.ASCII)
_OF_A_RUN = ("run.json", "checkpoints/*", "corpora/*", "added/*", "updates/*")


def located(run: epath.PathLike) -> RunFolder:
    """OWNER/NAME is a repository unless there is a folder OWNER. After hf:// it always is. @REVISION may follow."""
    named = _REPOSITORY.fullmatch(os.fspath(run))
    if not named or (not named["scheme"] and os.path.lexists(named["owner"])):
        return RunFolder.at(run)
    say(f"Fetching the run {named['name']} from the Hugging Face Hub.")
    try:  # The manifest comes first, so that nothing large is fetched from a repository that holds no run.
        manifest = huggingface_hub.hf_hub_download(named["name"], "run.json", revision=named["revision"])
        commit = epath.Path(manifest).parent.name
        return RunFolder.at(snapshot(named["name"], commit, _OF_A_RUN))
    except Exception as error:  # A transfer that breaks off raises its own library's errors.
        raise RingError(
            f"{run} is not a run: there is no such folder, and no run.json could be fetched from the Hugging Face Hub "
            f"({(str(error).strip() or repr(error)).splitlines()[0]}). Check the name, and log in if it is private."
        ) from None
