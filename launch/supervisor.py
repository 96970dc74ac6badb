"""Keeps a job going on a queued resource, through preemption and maintenance, and never leaves the resource behind."""

import argparse
import contextlib
import itertools
import json
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Sequence

from job import STOPPED, say
from queued_resource import ABANDONED_SECONDS, LOST, RUNNING, QueuedResource

_QUEUED = ("CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES")
_MOST_FAILED_CALLS = 40
_CALL_SECONDS = 900
# A job can end some minutes before its resource is marked as preempted, or its worker goes down.
_POLLS_TO_BLAME = 8
# How long a worker may be away. It must end before the other workers take the slice for abandoned.
_AWAY_SECONDS = ABANDONED_SECONDS / 2
_NO_CONNECTION = 255
_ENDED_FROM_OUTSIDE = {LOST, str(STOPPED), str(128 + signal.SIGTERM)}


class JobLost(Exception):
    """The job can resume on the same slice."""


class SliceLost(Exception):
    """The job can resume on a new slice."""


class Failed(Exception):
    """It would happen again, at the same price."""


class Supervisor:
    def __init__(self, resource: QueuedResource, options: argparse.Namespace) -> None:
        self._resource, self._options = resource, options
        self._seconds_left = 3600 * options.max_hours
        self._saving_seconds = options.poll_seconds * _POLLS_TO_BLAME
        self._held_since: float | None = None
        self._boots: set[str] = set()
        """The workers' boot ids, when they last answered."""
        self._attempt = 1

    def run(self) -> None:
        while True:
            try:
                return self._run_on_a_new_slice()
            except SliceLost as cause:
                self._allow_another_attempt(cause)
            finally:
                self._tear_down()
                self._seconds_left, self._held_since, self._boots = self._left(), None, set()
            self._check_time()

    def _run_on_a_new_slice(self) -> None:
        if subprocess.run(self._resource.create(int(self._left())), check=False).returncode:
            raise Failed("The queued resource could not be created.")
        self._wait_for_tpu()
        self._statuses()
        while True:
            try:
                return self._run_job()
            except JobLost as cause:
                self._allow_another_attempt(cause)
            self._check_time()

    def _run_job(self) -> None:
        """Every worker starts afresh: JAX's hosts join only once, and a repaired one may have an empty disk."""
        resource = self._resource
        say(f"Installing commit {resource.commit[:12]}.")
        self._must(resource.copy(), "The code could not be copied.")
        self._must(resource.install(), "Installing failed.")
        self._must(resource.start(int(self._left())), "The job could not be started.")
        while True:  # Following ends with the job, or with the connection.
            self._watch(resource.follow(), self._has_finished)
            if self._has_finished():
                return
            self._pause()

    def _must(self, command: Sequence[str], failure: str) -> None:
        if status := self._watch(command):
            self._wait_for_a_cause()
            raise JobLost("The connection to a worker broke.") if status == _NO_CONNECTION else Failed(failure)

    def _allow_another_attempt(self, cause: Exception) -> None:
        say(f"{cause} That was attempt {self._attempt} of {self._options.max_retries + 1}.")
        if self._attempt > self._options.max_retries:
            raise Failed("It was interrupted more often than --max-retries allows. The same command resumes the run.")
        self._attempt += 1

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

    def _watch(self, command: Sequence[str], check: Callable[[], object] = lambda: None) -> int:
        """A connection to a worker that has gone may hang, so the resource is watched meanwhile."""
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
            try:
                while True:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        return process.wait(self._options.poll_seconds)
                    self._state()
                    self._check_time(self._saving_seconds)
                    check()
            finally:
                process.terminate()

    def _has_finished(self) -> bool:
        statuses = self._statuses()
        if failures := statuses - {"0", RUNNING}:
            # One worker's fate brings the others down, each with a failure of its own.
            if self._wait_for_a_cause() & _ENDED_FROM_OUTSIDE:
                raise JobLost("The job was stopped from outside.")
            raise Failed(f"The job ended with status {min(failures)}. Nothing interrupted it, so it is not resumed.")
        return statuses == {"0"}

    def _wait_for_a_cause(self) -> set[str]:
        """Raises if a preemption, a reboot or the time limit turns out to explain a failure. Or gives the statuses."""
        for _ in range(_POLLS_TO_BLAME):
            self._pause()
            statuses = self._statuses()
            if RUNNING not in statuses:
                self._check_time()
        return statuses

    def _statuses(self) -> set[str]:
        """Raises if a worker has rebooted, which leaves the resource ACTIVE."""
        reports = re.findall(r"status=(\w*) boot=(\S+)", self._reach_every_worker())
        statuses, boots = {status for status, _ in reports}, {boot for _, boot in reports}
        before, self._boots = self._boots, boots
        if before - boots and statuses != {"0"}:
            raise JobLost("A worker has rebooted.")
        return statuses

    def _reach_every_worker(self) -> str:
        give_up, tries = time.monotonic() + _AWAY_SECONDS, itertools.count(1)
        while (answers := _output(self._resource.statuses())) is None:
            if not self._boots and next(tries) > _POLLS_TO_BLAME:
                raise Failed("The workers cannot be reached. Check that the network lets ssh in from this machine.")
            if self._boots and time.monotonic() > give_up:
                raise SliceLost("A worker has not come back.")
            self._pause()
        return answers

    def _pause(self) -> None:
        self._state()
        self._check_time(self._saving_seconds)
        time.sleep(self._options.poll_seconds)

    def _state(self) -> str:
        for _ in range(_MOST_FAILED_CALLS):
            described = json.loads(_output(self._resource.describe()) or "{}").get("state", {})
            if state := described.get("state"):
                if state in ("SUSPENDING", "SUSPENDED") and described.get("stateInitiator") != "USER":
                    raise SliceLost("Preempted.")
                if state in (*_QUEUED, "PROVISIONING", "ACTIVE"):
                    return state
                reason = described.get("failedData", {}).get("error", {}).get("message", "")
                raise Failed(f"The queued resource is {state}. {reason}".rstrip())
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
            if _output(self._resource.delete()) is not None or exists(self._resource) is False:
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


def exists(resource: QueuedResource) -> bool | None:
    names = _output(resource.names())
    return None if names is None else resource.name in names.split()
