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
from ring_jax.platform.tpus import Slice

import job
import remote

_SAVING_SECONDS = 120
_KEPT_SECONDS = 24 * 3600  # For their logs. Pods that have ended hold no chips.


def script(commands: Sequence[job.Command], deadline: int) -> str:
    """As a container's first process, bash must pass SIGTERM on. The deadline is a date, so that restarts share it."""
    lines = [f"{job.limited(command, 'ring', f'{deadline} - EPOCHSECONDS')} & wait $! || exit" for command in commands]
    return "\n".join([f"trap 'kill $!; wait $!; exit {job.STOPPED}' TERM", *lines])


def manifest(name: str, tpu: Slice, commands: Sequence[job.Command], options: argparse.Namespace) -> dict[str, Any]:
    seconds = int(3600 * options.max_hours)
    nodes = {"gke-tpu-accelerator": tpu.generation.gke_accelerator, "gke-tpu-topology": tpu.topology}
    nodes |= {"gke-spot": "true"} if options.spot else {}
    container = {
        "name": "ring",
        "image": options.image,
        # Kubernetes expands $(NAME) in a command, and turns $$ into $.
        "command": ["bash", "-c", script(commands, int(time.time()) + seconds).replace("$", "$$")],
        "ports": [{"containerPort": 8471}],  # libtpu's.
        "resources": {"limits": {"google.com/tpu": tpu.chips // tpu.hosts}},
    }
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": _SAVING_SECONDS,
        "serviceAccountName": options.service_account,
        "nodeSelector": {f"cloud.google.com/{key}": value for key, value in nodes.items()}
        | dict(options.node_selector),
        "containers": [container],
    }
    workers = {
        "parallelism": tpu.hosts,
        "completions": tpu.hosts,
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
    parser.add_argument("--max-retries", type=int, default=5, metavar="N", help="after preemption (default: 5)")
    options = parser.parse_args()

    tpu, typed = Slice.named(options.tpu), job.typed(options.words)
    require(options.max_retries >= 0, "--max-retries cannot be negative.")
    job.require_digest(options.image)
    preparation, commands = remote.commands(typed, options.sweep, options.prepare, tpu)
    name = job.resource_name(options.name, typed)
    kubectl = ["kubectl", *([f"--context={options.context}"] if options.context else [])]
    create = [*kubectl, "create", "-f", "-"]
    state = [*kubectl, "get", "jobset", name, "--ignore-not-found", "--output=json"]
    delete = [*kubectl, "delete", "jobset", name]
    if options.dry_run:
        steps = [shlex.join(state), f"{shlex.join(delete)}  # If it is there, and has ended."]
        job.say(
            "\n".join(["It would run:", *steps, *([preparation.line()] if preparation else []), shlex.join(create)])
        )
        print(yaml.safe_dump(manifest(name, tpu, commands, options), sort_keys=False), end="")
        return 0
    require(shutil.which("kubectl"), "kubectl is not on the PATH. Install it, and get the cluster's credentials.")
    earlier = subprocess.run(state, stdout=subprocess.PIPE, text=True, check=False)
    require(earlier.returncode == 0, "kubectl cannot list JobSets. Check --context, and that the cluster has JobSet.")
    if earlier.stdout.strip():
        ended = json.loads(earlier.stdout).get("status", {}).get("terminalState")
        require(ended, f"{name} is running already. To stop it: {shlex.join(delete)}")
        subprocess.run(delete, check=False)
    remote.prepare_here(preparation)
    text = yaml.safe_dump(manifest(name, tpu, commands, options))
    if status := subprocess.run(create, input=text, text=True, check=False).returncode:
        return status
    follow = [*kubectl, "logs", "-f", f"--max-log-requests={tpu.hosts}", "-l", f"jobset.sigs.k8s.io/jobset-name={name}"]
    job.say(f"Follow it with: {shlex.join(follow)}\nStop it with: {shlex.join(delete)}")
    return 0


if __name__ == "__main__":
    job.run_launcher(main)
