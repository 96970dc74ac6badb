import json
import signal
import subprocess
import sys
import time

import pytest
import yaml

from ring_jax.cli import arguments
from ring_jax.settings.bindings import configure

IMAGE = "example.invalid/ring@sha256:" + "0" * 64
TRAIN = ["train", "--data=gs://b/data", "--base=Qwen/Qwen3-8B", "--out=gs://b/$(run) 'a' $$", "--gin.MESH={'fsdp': 8}"]


@pytest.fixture
def manifest(launch, program, tmp_path):
    def made(*flags, more=()):
        status, out, err = launch(
            "gke.py", "--tpu=tpu7x-16", "--image", IMAGE, "--dry-run", *flags, "--", *TRAIN, *more
        )
        assert (status, (tmp_path / "contacted").exists()) == (0, False), err
        return yaml.safe_load(out)

    return made


def workers(manifest):
    return manifest["spec"]["replicatedJobs"][0]["template"]["spec"]


def container_command(manifest):
    return [word.replace("$$", "$") for word in workers(manifest)["template"]["spec"]["containers"][0]["command"]]


@pytest.mark.parametrize(
    ("tpu", "pods", "chips", "accelerator", "topology"),
    [
        ("tpu7x-16", 2, 4, "tpu7x", "2x2x2"),
        ("v6e-8", 2, 4, "tpu-v6e-slice", "2x4"),
        ("v5e-8", 2, 4, "tpu-v5-lite-podslice", "2x4"),
        ("v5e-16", 4, 4, "tpu-v5-lite-podslice", "4x4"),
    ],
)
def test_a_pod_runs_on_each_host(manifest, tpu, pods, chips, accelerator, topology):
    job = workers(manifest(f"--tpu={tpu}", "--spot"))
    pod = job["template"]["spec"]
    assert (job["parallelism"], pod["containers"][0]["resources"]["limits"]["google.com/tpu"]) == (pods, chips)
    assert list(pod["nodeSelector"].values()) == [accelerator, topology, "true"]


@pytest.mark.parametrize(
    ("flags", "nodes", "layout"),
    [
        ([], [8], (1, 8)),
        ([], [4, 4], (2, 4)),
        ([], [], (2, 4)),
        ([], None, (2, 4)),
        (["--chips-per-host=8"], [], (1, 8)),
    ],
)
def test_eight_chips_are_laid_out_as_the_clusters_nodes_are(launch, program, tmp_path, flags, nodes, layout):
    items = [{"status": {"capacity": {"google.com/tpu": str(chips)}}} for chips in nodes or []]
    listing = "exit 1" if nodes is None else f"echo '{json.dumps({'items': items})}'"
    cases = f"'get nodes '*gke-tpu-topology=2x4*) {listing} ;; create*) cat > {tmp_path / 'created'} ;;"
    program("kubectl", f'#!/bin/sh\ncase "$*" in {cases} esac')
    status, _, err = launch("gke.py", "--tpu=v6e-8", "--image", IMAGE, *flags, "--", *TRAIN)
    job = workers(yaml.safe_load((tmp_path / "created").read_text()))
    limits = job["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert (status, job["parallelism"], limits["google.com/tpu"]) == (0, *layout)
    assert ("--chips-per-host 8" in err) == (not flags and not nodes)


@pytest.mark.parametrize(
    ("flags", "words", "message"),
    [
        (["--tpu=v6e-16", "--chips-per-host=8"], [], "must be 4 for v6e-16"),
        (["--tpu=v6e-8", "--grace-seconds=0"], [], "--grace-seconds"),
        (["--tpu=v6e-8"], ["--corpus=gs://b/docs", "--gin.Teacher.kind=base"], "has 2. Add --prepare"),
    ],
)
def test_what_the_nodes_cannot_do_is_refused(launch, program, flags, words, message):
    status, _, err = launch("gke.py", "--image", IMAGE, "--dry-run", *flags, "--", *TRAIN, *words)
    assert (status, message in err) == (2, True), err


@pytest.mark.parametrize(
    ("flags", "words", "grace", "minutes"),
    [
        ([], [], 120, 5),
        (["--spot"], [], 15, 2),
        (["--spot"], ["--gin.Checkpointing.minutes=9"], 15, 9),
        (["--spot", "--grace-seconds=105"], [], 105, 5),
    ],
)
def test_a_pod_with_no_time_for_a_last_checkpoint_saves_more_often(manifest, program, flags, words, grace, minutes):
    program("ring", f"#!{sys.executable} -S\nimport json, sys\nprint(json.dumps(sys.argv[1:]))")
    made = manifest(*flags, more=words)
    arrived = arguments.parse(json.loads(subprocess.check_output(container_command(made))))
    assert workers(made)["template"]["spec"]["terminationGracePeriodSeconds"] == grace
    assert configure([], arrived.gin_params).checkpointing.minutes == minutes


@pytest.mark.parametrize(("status", "output"), [(134, "waited 120\n"), (75, ""), (0, "")])
def test_a_spot_pod_whose_peer_is_cut_off_lets_the_preemption_be_seen_first(manifest, program, status, output):
    program("ring", f"#!/bin/sh\nexit {status}")
    program("sleep", "#!/bin/sh\necho waited $1")
    ran = subprocess.run(container_command(manifest("--spot")), capture_output=True, text=True, check=False)
    assert (ran.returncode, ran.stdout) == (status, output)


def test_the_words_arrive_intact_and_a_failure_keeps_its_status(manifest, program):
    program("ring", f"#!{sys.executable} -S\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\nsys.exit(2)")
    ran = subprocess.run(container_command(manifest()), capture_output=True, text=True, check=False)
    assert (ran.returncode, json.loads(ran.stdout)) == (2, [*TRAIN, "--stopped-status=75"])


def test_sigterm_reaches_ring_and_only_that_status_earns_a_restart(manifest, program):
    program("ring", "#!/bin/bash\ntrap 'echo saved; exit 75' TERM\necho ready\nwhile :; do sleep 0.05; done")
    made = manifest("--max-retries=3")
    with subprocess.Popen(container_command(made), stdout=subprocess.PIPE, text=True) as container:
        assert container.stdout.readline() == "ready\n"
        time.sleep(0.1)
        container.send_signal(signal.SIGTERM)
        assert "saved" in container.communicate()[0]
    assert workers(made)["podFailurePolicy"]["rules"][1]["onExitCodes"]["values"] == [container.returncode]
    policy = made["spec"]["failurePolicy"]
    assert (policy["maxRestarts"], [rule["action"] for rule in policy["rules"]]) == (3, ["RestartJobSet", "FailJobSet"])


def test_the_hours_are_capped(manifest, program):
    program("ring", "#!/bin/sh\nexec sleep 600")
    assert subprocess.run(container_command(manifest("--max-hours=0.0001")), check=False).returncode == 124


@pytest.mark.parametrize(
    ("earlier", "status", "verbs"),
    [
        ("", 0, "get create"),
        ('{"status": {"terminalState": "Failed"}}', 0, "get delete create"),
        ('{"status": {"restarts": 1}}', 2, "get"),
    ],
)
def test_an_earlier_launch_is_replaced_only_once_it_has_ended(launch, program, tmp_path, earlier, status, verbs):
    program("kubectl", f"#!/bin/sh\necho $1 >> {tmp_path / 'verbs'}\ntest $1 != get || echo '{earlier}'")
    assert launch("gke.py", "--tpu=tpu7x-16", "--image", IMAGE, "--", *TRAIN)[0] == status
    assert (tmp_path / "verbs").read_text().split() == verbs.split()


def test_the_reason_for_the_last_failure_is_given_before_it_is_deleted(launch, program):
    last = {"terminalState": "Failed", "conditions": [{"type": "Failed", "message": "It reached max restarts."}]}
    program("kubectl", f"#!/bin/sh\ntest $1 != get || echo '{json.dumps({'status': last})}'")
    assert "It reached max restarts." in launch("gke.py", "--tpu=tpu7x-16", "--image", IMAGE, "--", *TRAIN)[2]


def test_an_image_must_be_pinned(launch, program):
    status, _, err = launch("gke.py", "--tpu=v6e-8", "--image=example.invalid/ring:latest", "--", *TRAIN)
    assert (status, "DIGEST" in err) == (2, True)
