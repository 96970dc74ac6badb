"""Runs a `ring` command on a Cloud TPU slice: creates it, installs, runs, resumes after preemption, and deletes it.

python launch/gcloud.py --tpu v6e-16 --zone ZONE --project PROJECT --spot -- train --corpus ... --out gs://...
"""

import argparse
import contextlib
import math
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence

from ring_jax.errors import require
from ring_jax.platform.tpus import Slice

import job
import remote
from job import say
from queued_resource import RUNNING, QueuedResource, pinned_commit

_QUEUED = ("CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES")
_MOST_FAILED_CALLS = 40
_CALL_SECONDS = 900
# A preempted job can end some minutes before its resource is marked so.
_POLLS_TO_BLAME = 8


class Preempted(Exception):
    pass


class Failed(Exception):
    pass


class Supervisor:
    def __init__(self, resource: QueuedResource, options: argparse.Namespace) -> None:
        self._resource, self._options = resource, options
        self._seconds_left = 3600 * options.max_hours
        self._held_since: float | None = None

    def run(self) -> None:
        for attempt in range(self._options.max_retries + 1):
            try:
                return self._attempt()
            except Preempted:
                say(f"Preempted, on attempt {attempt + 1} of {self._options.max_retries + 1}.")
            finally:
                self._tear_down()
                self._seconds_left, self._held_since = self._left(), None
            self._check_time()
        raise Failed("It was preempted more often than --max-retries allows. The same command resumes the run.")

    def _attempt(self) -> None:
        resource = self._resource
        if subprocess.run(resource.create(int(self._left())), check=False).returncode:
            raise Failed("The queued resource could not be created.")
        self._wait_for_tpu()
        say(f"Installing commit {resource.commit[:12]}.")
        if self._watch(resource.copy()) or self._watch(resource.install()):
            self._blame("Installing failed.")
        if self._watch(resource.start(int(self._left()))):
            self._blame("The job could not be started.")
        while True:  # Following ends with the job, or with the connection.
            self._watch(resource.follow())
            statuses = set(re.findall(r"status=(\w+)", _output(resource.statuses()) or ""))
            if statuses == {"0"}:  # Every worker has answered, or gcloud would have failed.
                return
            if failures := statuses - {"0", RUNNING}:
                self._blame(f"The job ended with status {min(failures)}.")
            self._pause_while_active()

    def _wait_for_tpu(self) -> None:
        give_up, last = time.monotonic() + 3600 * self._options.max_queue_hours, None
        while True:
            state = self._state()
            if state not in _QUEUED and self._held_since is None:
                self._held_since = time.monotonic()
            if state == "ACTIVE":
                return
            if state != last:
                say(f"{self._resource.name} is {(last := state)}.")
            if self._held_since is None and time.monotonic() > give_up:
                raise Failed("No TPU came within --max-queue-hours. Try another zone.")
            self._check_time()
            time.sleep(self._options.poll_seconds)

    def _watch(self, command: Sequence[str]) -> int:
        """A connection to a preempted worker may hang, so the resource is watched meanwhile."""
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
            try:
                while True:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        return process.wait(self._options.poll_seconds)
                    self._state()
                    self._check_time(grace=self._options.poll_seconds * _POLLS_TO_BLAME)
            finally:
                process.terminate()

    def _blame(self, failure: str) -> None:
        """Only preemption earns another attempt. Any other failure would happen again, at the same price."""
        for _ in range(_POLLS_TO_BLAME):
            self._pause_while_active()
        raise Failed(f"{failure} The TPU was not preempted, so it is not tried again.")

    def _pause_while_active(self) -> None:
        self._state()
        self._check_time()
        time.sleep(self._options.poll_seconds)

    def _state(self) -> str:
        for _ in range(_MOST_FAILED_CALLS):
            if described := (_output(self._resource.describe()) or "").split():
                state, *initiator = described
                if state in ("SUSPENDING", "SUSPENDED") and initiator != ["USER"]:
                    raise Preempted
                if state in (*_QUEUED, "PROVISIONING", "ACTIVE"):
                    return state
                raise Failed(f"The queued resource is {state}.")
            time.sleep(self._options.poll_seconds)
        raise Failed("The queued resource's state cannot be read.")

    def _left(self) -> float:
        return self._seconds_left - (0 if self._held_since is None else time.monotonic() - self._held_since)

    def _check_time(self, grace: float = 0) -> None:
        if self._left() < 1 - grace:
            raise Failed("The TPU has been held for --max-hours. The same command resumes the run.")

    def _tear_down(self) -> None:
        """A resource cannot be deleted while it is being provisioned, so this may take several tries."""
        say(f"Deleting {self._resource.name}.")
        for _ in range(_MOST_FAILED_CALLS):
            if _output(self._resource.delete()) is not None or _exists(self._resource) is False:
                return
            time.sleep(self._options.poll_seconds)
        raise Failed(f"THE TPU MAY STILL BE BILLED. Delete it with: {shlex.join(self._resource.delete())}")


def _output(command: Sequence[str]) -> str | None:
    """None if it fails. It is cut off from the terminal, so that no Ctrl-C or hang-up can stop a deletion."""
    try:
        ended = subprocess.run(
            command,
            input="",
            capture_output=True,
            text=True,
            timeout=_CALL_SECONDS,
            start_new_session=True,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return None
    if ended.returncode:
        say(ended.stderr.strip())
        return None
    return ended.stdout


def _exists(resource: QueuedResource) -> bool | None:
    names = _output(resource.names())
    return None if names is None else resource.name in names.split()


def _require_free(resource: QueuedResource) -> None:
    exists = _exists(resource)
    require(exists is not None, "gcloud cannot list queued resources. Check the login, --project and --zone.")
    require(not exists, f"{resource.name} exists already. If nothing uses it: {shlex.join(resource.delete())}")


def _print_dry_run(resource: QueuedResource, preparation: job.Command | None, options: argparse.Namespace) -> None:
    seconds = int(3600 * options.max_hours)
    steps = {
        "Make sure that the name is free.": [resource.names()],
        "Prepare the data, before a TPU is held.": [["ring", *preparation.words]] if preparation else [],
        "Pack the code.": [resource.pack()],
        "Ask for the TPU.": [resource.create(seconds)],
        f"Wait until it is ACTIVE, and keep checking every {options.poll_seconds:g} seconds.": [resource.describe()],
        "Install, and start. The limits in seconds fall as the hours are used.": [
            resource.copy(),
            resource.install(),
            resource.start(seconds),
        ],
        "Follow the logs, and read how the job ended.": [resource.follow(), resource.statuses()],
        f"Delete it, whatever happened. After preemption alone, ask again, up to {options.max_retries} times.": [
            resource.delete()
        ],
    }
    print("\n\n".join("\n".join([f"# {what}", *map(shlex.join, lines)]) for what, lines in steps.items() if lines))


def _options() -> argparse.Namespace:
    parser = job.parser(__doc__)
    parser.add_argument("--tpu", required=True, metavar="TYPE", help="such as v5e-16")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project", required=True)
    parser.add_argument("--spot", action="store_true", help="cheaper, and may be preempted")
    parser.add_argument("--name", help="of the queued resource (default: made from the run's folder)")
    parser.add_argument("--commit", metavar="REVISION", help="the code to run (default: HEAD, if nothing has changed)")
    parser.add_argument("--max-retries", type=int, default=5, metavar="N", help="after preemption (default: 5)")
    parser.add_argument("--max-queue-hours", type=float, default=12, metavar="H", help="for each attempt (default: 12)")
    parser.add_argument("--poll-seconds", type=float, default=30, metavar="S", help="default: 30")
    parser.add_argument(
        "--create-flag", action="append", default=[], metavar="FLAG", help="such as --create-flag=--reserved"
    )
    return parser.parse_args()


def main() -> int:
    options = _options()
    tpu, typed = Slice.named(options.tpu), job.typed(options.words)
    require(tpu.generation.runtime, f"Queued resources do not offer {tpu.generation.name}. Use launch/gke.py.")
    require(min(options.max_retries, options.poll_seconds) >= 0, "--max-retries and --poll-seconds cannot be negative.")
    preparation, commands = remote.commands(typed, options.sweep, options.prepare, tpu)
    commit = pinned_commit(options.commit, options.dry_run)
    resource = QueuedResource(
        name=job.resource_name(options.name, typed),
        tpu=tpu,
        zone=options.zone,
        project=options.project,
        create_flags=[*["--spot"] * options.spot, *options.create_flag],
        queue_seconds=math.ceil(3600 * options.max_queue_hours),
        commit=commit,
        archive=f"{tempfile.gettempdir()}/ring-jax-{commit[:12]}.tar",
        commands=commands,
    )
    if options.dry_run:
        _print_dry_run(resource, preparation, options)
        return 0

    require(shutil.which("gcloud"), "gcloud is not on the PATH. Install the Google Cloud CLI, and log in.")
    _require_free(resource)
    if preparation:
        remote.prepare_here(preparation)
        _require_free(resource)  # Or a launch that began meanwhile would lose its TPU to this one's teardown.
    subprocess.run(resource.pack(), check=True)
    try:
        Supervisor(resource, options).run()
    except Failed as failure:
        say(f"Error: {failure}")
        return 1
    say("The job has finished, and its TPU is deleted.")
    return 0


if __name__ == "__main__":
    job.run_launcher(main)
