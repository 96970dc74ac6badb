"""The gcloud commands for one queued resource, and the bash that they run on its workers."""

import dataclasses
import importlib.metadata
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence

from ring_jax.errors import require
from ring_jax.parallel.tpus import Slice

from job import ROOT, Command, limited, needs_seqio

RUNNING, LOST = "running", "lost"
# If the launcher is gone, the workers delete their own TPU this long after the job has ended, or should have.
ABANDONED_SECONDS = 1800
# The job's processes hold this lock, so it is free once they have gone, however they went.
_ALIVE = "! flock -ns ring.lock true"
_DEADLINE = "/var/tmp/ring-deadline"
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
        patience = "--ssh-flag=-oServerAliveInterval=30", "--ssh-flag=-oConnectTimeout=20"
        return self._gcloud("tpu-vm", "ssh", self.name, "--worker=all", *patience, f"--command={script}")

    def names(self) -> list[str]:
        return self._gcloud("queued-resources", "list", "--format=value(name.basename())")

    def pack(self) -> list[str]:
        return ["git", "-C", str(ROOT), "archive", f"--output={self.archive}", self.commit]

    def create(self, seconds: int) -> list[str]:
        """It carries both time limits, so that they hold even if the launcher dies in the queue."""
        # The script runs at every boot, and only the first may set the date.
        limit = f"test -s {_DEADLINE} || echo $(($(date +%s) + {seconds + ABANDONED_SECONDS})) > {_DEADLINE}; "
        limit += self._self_deletion(f"$(($(cat {_DEADLINE}) - $(date +%s)))")
        return self._gcloud(
            "queued-resources",
            "create",
            self.name,
            f"--node-id={self.name}",
            f"--accelerator-type={self.tpu.accelerator_type}",
            f"--runtime-version={self.tpu.generation.runtime}",
            f"--valid-until-duration={self.queue_seconds}s",
            f"--metadata=startup-script={_detached(limit, '/dev/null')}",
            *self.create_flags,
        )

    def describe(self) -> list[str]:
        return self._gcloud("queued-resources", "describe", self.name, "--format=json(state)")

    def delete(self, *flags: str) -> list[str]:
        return self._gcloud("queued-resources", "delete", self.name, "--force", *flags)

    def copy(self) -> list[str]:
        return self._gcloud("tpu-vm", "scp", self.archive, f"{self.name}:ring.tar", "--worker=all")

    def _self_deletion(self, after: int | str) -> str:
        return f"sleep {after}; {shlex.join(self.delete('--async'))}"

    def install(self) -> list[str]:
        """The image's own Python is too old, so uv fetches this machine's version."""
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        extras = "tpu,documents" + (",seqio" if any(map(needs_seqio, self.commands)) else "")
        steps = [
            # An earlier attempt may still hold the chips, or be waiting to delete the slice.
            f"if {_ALIVE}; then kill -KILL -- -$(cat ring/group); flock -w 120 ring.lock true; fi",
            "rm -rf ring && mkdir ring && tar -xf ring.tar -C ring && cd ring",
            "python3 -m pip install --quiet --user uv",
            f"python3 -m uv venv --quiet --python {python} .venv",
            f"python3 -m uv pip install --quiet --python .venv {shlex.join([f'.[{extras}]', *_pinned_dependencies()])}",
        ]
        return self._on_workers(" && ".join(steps))

    def start(self, seconds: int) -> list[str]:
        """It outlives the connection. gcloud repeats a command whose connection fails, so it starts only once."""
        job = " && ".join(limited(command, ".venv/bin/ring", f"{seconds} - SECONDS") for command in self.commands)
        script = f"{job} ; echo $? > ended && mv ended status; {self._self_deletion(ABANDONED_SECONDS)}"
        once = "cd ring || exit; mkdir started || exit 0; exec 9> ../ring.lock; flock 9"
        return self._on_workers(f"{once}; set -m; {_detached(script, 'log')} echo $! > group")

    def follow(self) -> list[str]:
        wait = f"while {_ALIVE} && test ! -e ring/status; do sleep 1; done"
        return self._on_workers(f"tail -n 100 -F ring/log & {wait}; sleep 1; kill $!")

    def statuses(self) -> list[str]:
        """The lock is tried first, so that a job which ends meanwhile is not taken for lost."""
        return self._on_workers(
            f"{_ALIVE} && job={RUNNING} || job={LOST}; "
            "echo status=$(cat ring/status 2> /dev/null || echo $job) boot=$(cat /proc/sys/kernel/random/boot_id)"
        )


def _detached(script: str, log: str) -> str:
    return f"( trap '' HUP; {script} ) > {log} 2>&1 < /dev/null &"
