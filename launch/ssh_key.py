"""gcloud first uses its ssh key when the TPU has come, which may be hours later. This finds out now if it can."""

import os
import pathlib
import shutil
import subprocess

from ring_jax.errors import require


def make_usable(hosts: int) -> None:
    require(shutil.which("ssh"), "ssh is not on the PATH. Install OpenSSH, which gcloud reaches the workers with.")
    key = pathlib.Path("~/.ssh/google_compute_engine").expanduser()
    public = key.with_suffix(".pub")
    require(
        key.exists() == public.exists(),
        f"Only one of {key} and {public} is there. Restore the other, or remove it and gcloud will make a new pair.",
    )
    if key.exists():  # Or gcloud makes one, with no passphrase.
        fingerprint = _run("ssh-keygen", "-lf", public).stdout.split()[1:2]
        if set(fingerprint) & set(_run("ssh-add", "-l").stdout.split()):
            return
        opened = _run("ssh-keygen", "-y", "-P", "", "-f", key)
        cause = opened.stderr.strip().rpartition("\n")[2]
        require(
            opened.returncode == 0,
            f"gcloud's ssh key cannot be used unattended ({cause}). If it has a passphrase, start ssh-agent and run: "
            f"ssh-add {key}",
        )
    if hosts > 1:
        # The key needs no agent. But scp to several workers refuses to start beside an agent that holds only others.
        os.environ.pop("SSH_AUTH_SOCK", None)


def _run(*words: str | pathlib.Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(words, input="", capture_output=True, text=True, check=False)
