"""The gcloud commands for one queued resource, and the bash that they run on its workers."""

import dataclasses
import importlib.metadata
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence

from ring_jax.errors import require
from ring_jax.platform.tpus import Slice

from job import ROOT, Command, limited, needs_seqio

RUNNING = "running"
# If the launcher is gone, the workers delete their own TPU this long after the job has ended, or should have.
_ABANDONED_SECONDS = 1800
_SHIPPED = ("ring_jax", "pallas_kernels", "gin", "setup.py")


def pinned_commit(revision: str | None, dry_run: bool) -> str:
    def git(*words: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(["git", "-C", ROOT, *words], capture_output=True, text=True, check=False)

    commit = git("rev-parse", "--verify", "--end-of-options", f"{revision or 'HEAD'}^{{commit}}")
    require(commit.returncode == 0, f"{revision or 'HEAD'} is not a commit of {ROOT}. The TPU runs a commit's code.")
    if not revision and git("status", "--porcelain", "--", *_SHIPPED).stdout:
        message = "The code has uncommitted changes, which would not run. Commit them, or give --commit HEAD."
        require(dry_run, message)
        print(f"Warning: {message}", file=sys.stderr)
    return commit.stdout.strip()


def _pinned_dependencies() -> list[str]:
    """The versions installed here, so that a relaunch runs the same libraries."""
    needs = [need for need in importlib.metadata.requires("ring-jax") or () if ";" not in need]
    return [f"{name}=={importlib.metadata.version(name)}" for name in (re.split(r"[^\w-]", need)[0] for need in needs)]


@dataclasses.dataclass(frozen=True)
class QueuedResource:
    name: str
    tpu: Slice
    zone: str
    project: str
    create_flags: Sequence[str]
    queue_seconds: int
    commit: str
    archive: str
    commands: Sequence[Command]

    def _gcloud(self, *words: str) -> list[str]:
        return ["gcloud", "compute", "tpus", *words, f"--zone={self.zone}", f"--project={self.project}", "--quiet"]

    def _on_workers(self, script: str) -> list[str]:
        keep_alive = "--ssh-flag=-oServerAliveInterval=30"
        return self._gcloud("tpu-vm", "ssh", self.name, "--worker=all", keep_alive, f"--command={script}")

    def names(self) -> list[str]:
        return self._gcloud("queued-resources", "list", "--format=value(name.basename())")

    def pack(self) -> list[str]:
        return ["git", "-C", str(ROOT), "archive", f"--output={self.archive}", self.commit]

    def create(self, seconds: int) -> list[str]:
        """It carries both time limits, so that they hold even if the launcher dies in the queue."""
        return self._gcloud(
            "queued-resources",
            "create",
            self.name,
            f"--node-id={self.name}",
            f"--accelerator-type={self.tpu.accelerator_type}",
            f"--runtime-version={self.tpu.generation.runtime}",
            f"--valid-until-duration={self.queue_seconds}s",
            f"--metadata=startup-script={_detached(self._self_deletion(seconds), '/dev/null')}",
            *self.create_flags,
        )

    def describe(self) -> list[str]:
        return self._gcloud(
            "queued-resources", "describe", self.name, "--format=value(state.state,state.stateInitiator)"
        )

    def delete(self, *flags: str) -> list[str]:
        return self._gcloud("queued-resources", "delete", self.name, "--force", *flags)

    def copy(self) -> list[str]:
        return self._gcloud("tpu-vm", "scp", self.archive, f"{self.name}:ring.tar", "--worker=all")

    def _self_deletion(self, after: int) -> str:
        return f"sleep {after + _ABANDONED_SECONDS}; {shlex.join(self.delete('--async'))}"

    def install(self) -> list[str]:
        """The image's own Python is too old, so uv fetches this machine's version."""
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        extras = "tpu,seqio" if any(map(needs_seqio, self.commands)) else "tpu"
        steps = [
            "rm -rf ring && mkdir ring && tar -xf ring.tar -C ring && cd ring",
            "python3 -m pip install --quiet --user uv",
            f"python3 -m uv venv --quiet --python {python} .venv",
            f"python3 -m uv pip install --quiet --python .venv {shlex.join([f'.[{extras}]', *_pinned_dependencies()])}",
        ]
        return self._on_workers(" && ".join(steps))

    def start(self, seconds: int) -> list[str]:
        """It outlives the connection. gcloud repeats a command whose connection fails, so it starts only once."""
        job = " && ".join(limited(command, ".venv/bin/ring", f"{seconds} - SECONDS") for command in self.commands)
        script = f"{job} ; echo $? > ended && mv ended status; {self._self_deletion(0)}"
        return self._on_workers(f"cd ring || exit; mkdir started || exit 0; {_detached(script, 'log')}")

    def follow(self) -> list[str]:
        return self._on_workers(
            "tail -n 100 -F ring/log & until test -e ring/status; do sleep 1; done; sleep 1; kill $!"
        )

    def statuses(self) -> list[str]:
        return self._on_workers(f"echo status=$(cat ring/status 2> /dev/null || echo {RUNNING})")


def _detached(script: str, log: str) -> str:
    return f"( trap '' HUP; {script} ) > {log} 2>&1 < /dev/null &"
