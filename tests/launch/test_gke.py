import json
import signal
import subprocess
import sys
import time

import pytest
import yaml

IMAGE = "example.invalid/ring@sha256:" + "0" * 64
TRAIN = ["train", "--data=gs://b/data", "--base=Qwen/Qwen3-8B", "--out=gs://b/$(run) 'a' $$", "--gin.MESH={'fsdp': 8}"]


@pytest.fixture
def manifest(launch, program, tmp_path):
    def made(*flags):
        status, out, err = launch("gke.py", "--tpu=tpu7x-16", "--image", IMAGE, "--dry-run", *flags, "--", *TRAIN)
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
        ("v6e-8", 1, 8, "tpu-v6e-slice", "2x4"),
        ("v5e-16", 4, 4, "tpu-v5-lite-podslice", "4x4"),
    ],
)
def test_a_pod_runs_on_each_host(manifest, tpu, pods, chips, accelerator, topology):
    job = workers(manifest(f"--tpu={tpu}", "--spot"))
    pod = job["template"]["spec"]
    assert (job["parallelism"], pod["containers"][0]["resources"]["limits"]["google.com/tpu"]) == (pods, chips)
    assert list(pod["nodeSelector"].values()) == [accelerator, topology, "true"]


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


def test_an_image_must_be_pinned(launch, program):
    status, _, err = launch("gke.py", "--tpu=v6e-8", "--image=example.invalid/ring:latest", "--", *TRAIN)
    assert (status, "DIGEST" in err) == (2, True)
