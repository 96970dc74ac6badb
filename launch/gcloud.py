"""Runs a `ring` command on a Cloud TPU slice: creates it, installs, runs, resumes if interrupted, and deletes it.

python launch/gcloud.py --tpu v6e-16 --zone ZONE --project PROJECT --spot -- train --corpus ... --out gs://...
"""

import argparse
import math
import shlex
import shutil
import subprocess
import tempfile

from ring_jax.errors import require
from ring_jax.parallel.tpus import Slice

import job
import remote
import ssh_key
from job import say
from queued_resource import QueuedResource, pinned_commit
from supervisor import Failed, Supervisor, exists


def _require_free(resource: QueuedResource) -> None:
    taken = exists(resource)
    require(taken is not None, "gcloud cannot list queued resources. Check the login, --project and --zone.")
    require(not taken, f"{resource.name} exists already. If nothing uses it: {shlex.join(resource.delete())}")


def _print_dry_run(resource: QueuedResource, preparation: job.Command | None, options: argparse.Namespace) -> None:
    seconds = int(3600 * options.max_hours)
    steps = {
        "Make sure that the name is free.": [resource.names()],
        "Prepare the data, before a TPU is held.": [["ring", *preparation.words]] if preparation else [],
        "Pack the code.": [resource.pack()],
        "Ask for the TPU.": [resource.create(seconds)],
        f"Wait until it is ACTIVE, and keep checking every {options.poll_seconds:g} seconds.": [resource.describe()],
        "Install, and start. After a worker's reboot, do so again. The limits in seconds fall as the hours are used.": [
            resource.copy(),
            resource.install(),
            resource.start(seconds),
        ],
        "Follow the logs, and keep asking every worker how the job stands.": [resource.follow(), resource.statuses()],
        f"Delete it, whatever happened. If the slice was lost, ask again, up to {options.max_retries} times.": [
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
    parser.add_argument("--max-retries", type=int, default=5, metavar="N", help="after interruptions (default: 5)")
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
    remote.check_hosts(commands, tpu.hosts)
    commit = pinned_commit(options.commit, options.dry_run)
    resource = QueuedResource(
        name=job.resource_name(options.name, typed),
        tpu=tpu,
        zone=options.zone,
        project=options.project,
        create_flags=[*(["--spot"] if options.spot else []), *options.create_flag],
        queue_seconds=math.ceil(3600 * options.max_queue_hours),
        commit=commit,
        archive=f"{tempfile.gettempdir()}/ring-jax-{commit[:12]}.tar",
        commands=commands,
    )
    if options.dry_run:
        _print_dry_run(resource, preparation, options)
        return 0

    require(shutil.which("gcloud"), "gcloud is not on the PATH. Install the Google Cloud CLI, and log in.")
    ssh_key.make_usable(tpu.hosts)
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
