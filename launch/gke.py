"""Runs a `ring` command on a TPU node pool in GKE, as a JobSet. This is the way to TPU7x.

python launch/gke.py --tpu tpu7x-16 --image IMAGE@sha256:... --context CLUSTER -- train --corpus ... --out gs://...

With --dry-run, standard output is the manifest, which `kubectl create -f -` takes.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import time
from collections.abc import Sequence
from typing import Any

import yaml

from ring_jax.errors import require
from ring_jax.parallel.tpus import Slice

import job
import remote

_SAVING_SECONDS = 120
_SPOT_SECONDS = 15  # All that a preempted node gives its pods, whatever they ask for, unless its pool is set otherwise.
_HURRIED_MINUTES = 2  # Between checkpoints, where there may be no time for a last one.
_NEWS_SECONDS = 120  # For Kubernetes to learn that a node has gone.
_TIMED_OUT = 124
_CHIPS = "google.com/tpu"
_KEPT_SECONDS = 24 * 3600  # For their logs. Pods that have ended hold no chips.


def script(commands: Sequence[job.Command], deadline: int, linger: bool) -> str:
    """As a container's first process, bash must pass SIGTERM on. The deadline is a date, so that restarts share it.

    The first pod to fail decides whether the JobSet restarts. A host that is cut off brings the others down, so with
    `linger` they hold their own failure back until its preemption is known.
    """
    lines = [f"trap 'kill $!; wait $!; exit {job.STOPPED}' TERM"]
    if linger:
        pause = f"sleep {_NEWS_SECONDS} & wait $!"
        lines += [f"fail() {{ case $1 in {job.STOPPED} | {_TIMED_OUT}) ;; *) {pause} ;; esac; exit $1; }}"]
    for command in commands:
        limited = job.limited(command, "ring", f"{deadline} - EPOCHSECONDS")
        lines += [f"{limited} & wait $! || {'fail $?' if linger else 'exit'}"]
    return "\n".join(lines)


def _saving_often(command: job.Command) -> job.Command:
    bindings = command.bindings()
    if not command.trains or bindings is None or any(one.startswith("Checkpointing.") for one in bindings):
        return command
    return command.plus(f"--gin_param=Checkpointing.minutes = {_HURRIED_MINUTES}")


def _node_labels(tpu: Slice, options: argparse.Namespace) -> dict[str, str]:
    labels = {"gke-tpu-accelerator": tpu.generation.gke_accelerator, "gke-tpu-topology": tpu.topology}
    labels |= {"gke-spot": "true"} if options.spot else {}
    return {f"cloud.google.com/{key}": value for key, value in labels.items()} | dict(options.node_selector)


def _hosts(tpu: Slice, options: argparse.Namespace, kubectl: Sequence[str]) -> int:
    """A pod must ask for all of its node's chips, and 2x4 is built from two VMs of 4 chips, or from one of 8."""
    sizes = sorted({min(tpu.chips, 4), tpu.chips // tpu.hosts})
    if chips := options.chips_per_host:
        require(chips in sizes, f"--chips-per-host must be {' or '.join(map(str, sizes))} for {tpu}.")
        return tpu.chips // chips
    if len(sizes) > 1:
        seen = set() if options.dry_run else _chips_on_nodes(_node_labels(tpu, options), kubectl)
        if found := seen.intersection(sizes):
            return tpu.chips // max(found)
        job.say(
            f"With no node to go by, {tpu} is taken to be two VMs of 4 chips, as XPK builds it. If the pool's "
            "machine type ends in -8t, the pods will never start: give --chips-per-host 8."
        )
    return tpu.chips // sizes[0]


def _chips_on_nodes(labels: dict[str, str], kubectl: Sequence[str]) -> set[int]:
    """Empty if the pool is scaled to zero, or if this user may not list nodes."""
    selector = ",".join(map("=".join, labels.items()))
    command = [*kubectl, "get", "nodes", f"--selector={selector}", "--output=json"]
    nodes = json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout or "{}")
    return {int(node["status"].get("capacity", {}).get(_CHIPS, 0)) for node in nodes.get("items", [])}


def manifest(
    name: str, tpu: Slice, hosts: int, commands: Sequence[job.Command], options: argparse.Namespace
) -> dict[str, Any]:
    seconds = int(3600 * options.max_hours)
    grace = options.grace_seconds or (_SPOT_SECONDS if options.spot else _SAVING_SECONDS)
    if grace < _SAVING_SECONDS / 2:
        commands = [*map(_saving_often, commands)]
    bash = script(commands, int(time.time()) + seconds, linger=options.spot and hosts > 1)
    container = {
        "name": "ring",
        "image": options.image,
        # Kubernetes expands $(NAME) in a command, and turns $$ into $.
        "command": ["bash", "-c", bash.replace("$", "$$")],
        "ports": [{"containerPort": 8471}],  # libtpu's.
        "resources": {"limits": {_CHIPS: tpu.chips // hosts}},
    }
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": grace,
        "serviceAccountName": options.service_account,
        "nodeSelector": _node_labels(tpu, options),
        "containers": [container],
    }
    workers = {
        "parallelism": hosts,
        "completions": hosts,
        "completionMode": "Indexed",
        "backoffLimit": 0,
        "activeDeadlineSeconds": seconds + _SAVING_SECONDS,
        # These two, and no other failure, end the Job with the reason PodFailurePolicy.
        "podFailurePolicy": {
            "rules": [
                {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [job.STOPPED]}},
            ]
        },
        "template": {"spec": pod},
    }
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {
            "name": name,
            "annotations": {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"},
        },
        "spec": {
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "failurePolicy": {
                "maxRestarts": options.max_retries,
                "rules": [
                    {"name": "preempted", "action": "RestartJobSet", "onJobFailureReasons": ["PodFailurePolicy"]},
                    {"name": "failed", "action": "FailJobSet"},
                ],
            },
            "replicatedJobs": [{"name": "workers", "replicas": 1, "template": {"spec": workers}}],
        },
    }


def _label(text: str) -> tuple[str, str]:
    key, value = text.split("=")
    return key, value


def main() -> int:
    parser = job.parser(__doc__)
    parser.add_argument("--tpu", required=True, metavar="TYPE", help="such as tpu7x-16")
    parser.add_argument("--image", required=True, help="built from launch/Dockerfile, and named by its digest")
    parser.add_argument("--context", help="kubectl's name for the cluster (default: the current one)")
    parser.add_argument("--spot", action="store_true", help="use a node pool of Spot VMs")
    parser.add_argument("--name", help="of the JobSet (default: made from the run's folder)")
    parser.add_argument("--service-account", default="default", metavar="NAME", help="one that can write to the bucket")
    parser.add_argument("--node-selector", type=_label, action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--chips-per-host", type=int, metavar="N", help="for v5e-8 and v6e-8 (default: as the nodes)")
    parser.add_argument(
        "--grace-seconds",
        type=int,
        metavar="S",
        help=f"that the pool gives a pod to save (default: {_SPOT_SECONDS} with --spot, or {_SAVING_SECONDS})",
    )
    parser.add_argument("--max-retries", type=int, default=5, metavar="N", help="after preemption (default: 5)")
    options = parser.parse_args()

    tpu, typed = Slice.named(options.tpu), job.typed(options.words)
    require(options.max_retries >= 0, "--max-retries cannot be negative.")
    require(options.grace_seconds is None or options.grace_seconds > 0, "--grace-seconds must be 1 or more.")
    job.require_digest(options.image)
    preparation, commands = remote.commands(typed, options.sweep, options.prepare, tpu)
    name = job.resource_name(options.name, typed)
    kubectl = ["kubectl", *([f"--context={options.context}"] if options.context else [])]
    create = [*kubectl, "create", "-f", "-"]
    state = [*kubectl, "get", "jobset", name, "--ignore-not-found", "--output=json"]
    delete = [*kubectl, "delete", "jobset", name]
    require(
        options.dry_run or shutil.which("kubectl"),
        "kubectl is not on the PATH. Install it, and get the cluster's credentials.",
    )
    hosts = _hosts(tpu, options, kubectl)
    remote.check_hosts(commands, hosts)
    if options.dry_run:
        steps = [shlex.join(state), f"{shlex.join(delete)}  # If it is there, and has ended."]
        job.say(
            "\n".join(["It would run:", *steps, *([preparation.line()] if preparation else []), shlex.join(create)])
        )
        print(yaml.safe_dump(manifest(name, tpu, hosts, commands, options), sort_keys=False), end="")
        return 0
    earlier = subprocess.run(state, stdout=subprocess.PIPE, text=True, check=False)
    require(earlier.returncode == 0, "kubectl cannot list JobSets. Check --context, and that the cluster has JobSet.")
    if earlier.stdout.strip():
        last = json.loads(earlier.stdout).get("status", {})
        require(last.get("terminalState"), f"{name} is running already. To stop it: {shlex.join(delete)}")
        for condition in last.get("conditions", []):  # Deleting it loses them.
            if condition["type"] == "Failed":
                job.say(f"The last launch failed: {condition['message']}")
        subprocess.run(delete, check=False)
    remote.prepare_here(preparation)
    text = yaml.safe_dump(manifest(name, tpu, hosts, commands, options))
    if status := subprocess.run(create, input=text, text=True, check=False).returncode:
        return status
    pods = "-l", f"jobset.sigs.k8s.io/jobset-name={name}"
    follow, why = [*kubectl, "logs", "-f", f"--max-log-requests={hosts}", *pods], [*kubectl, "describe", "pods", *pods]
    job.say(f"Follow it with: {shlex.join(follow)}\nStop it with: {shlex.join(delete)}")
    job.say(f"If it stays Pending, or fails, the reason is in: {shlex.join(why)}")
    return 0


if __name__ == "__main__":
    job.run_launcher(main)
