import argparse
import json
import os
import pathlib
import shlex
import shutil
import subprocess
import sys

import pytest

from ring_jax import RingError
from ring_jax.cli import arguments
from ring_jax.settings.bindings import configure

PLACE = ["--tpu", "v5e-4", "--zone", "z", "--project", "p", "--commit", "HEAD", "--poll-seconds", "0.2"]
AWKWARD = [
    "--gin_param",
    """judge/Endpoint.model = "it's $(a) `b`; \\\\ & !c" """,
    "--gin.judge/Endpoint.url=http://x/a b",
]
TRAIN = ["train", "--corpus", "gs://b/my docs.jsonl", "--base", "Qwen/Qwen3-8B", "--out", "gs://b/run", *AWKWARD]
TWO_WORKERS = ["--tpu=v5p-16", "--max-hours=0.02"]


class Cloud:
    def __init__(self, folder, launch):
        self.folder, self._launch = folder, launch

    def run(self, fates, *flags, words=TRAIN):
        (self.folder / "fates").write_text("\n".join(fates))
        return self._launch("gcloud.py", *PLACE, *flags, "--", *words)

    def lines(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    def count(self, verb):
        return sum(call[3] == verb for call in self.lines("calls"))

    @property
    def held(self):
        return (self.folder / "name").exists()


@pytest.fixture
def cloud(tmp_path, monkeypatch, launch, program):
    for name in ("gcloud", "ring"):
        program(name, f"#!{sys.executable} -S\n" + pathlib.Path(__file__).with_name(f"fake_{name}.py").read_text())
    program("ssh", "#!/bin/sh\nexit 255\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    shutil.copy(tmp_path / "bin" / "ring", tmp_path)
    monkeypatch.setenv("CLOUD", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return Cloud(tmp_path, launch)


def dry_run(launch, *flags, words=TRAIN):
    status, out, err = launch("gcloud.py", *PLACE, "--dry-run", *flags, "--", *words)
    assert status == 0, err
    return [shlex.split(line) for line in out.splitlines() if line and not line.startswith("#")]


def test_it_resumes_after_preemption_with_the_same_words_and_then_tears_down(cloud, launch):
    status, _, err = cloud.run(["75 SUSPENDED SERVICE", "137 SUSPENDING SERVICE", "0 ACTIVE"], "--spot")
    assert (status, cloud.count("create"), cloud.held) == (0, 3, False), err
    assert cloud.lines("ran") == [[*TRAIN, "--stopped-status=75"]] * 3
    assert "queued-resources delete" in (cloud.folder / "self_deletions").read_text()

    def without_numbers(calls):
        return {"".join(letter for letter in shlex.join(call) if not letter.isdigit()) for call in calls}

    printed = [line[1:] for line in dry_run(launch, "--spot") if line[0] == "gcloud"]
    assert without_numbers(printed) == without_numbers(cloud.lines("calls"))


@pytest.mark.parametrize(
    ("fates", "flags", "message"),
    [
        (["2 ACTIVE"], [], "ended with status 2"),
        (["75 SUSPENDED USER"], [], "is SUSPENDED"),
        (["never FAILED"], [], "is FAILED. There is no more capacity in the zone."),
        (["never WAITING_FOR_RESOURCES"], ["--max-queue-hours=0.0001"], "No TPU came"),
        (["75 SUSPENDED SERVICE"] * 2, ["--max-retries=1"], "--max-retries"),
        pytest.param(
            ["killed ACTIVE"], ["--max-retries=1", "--max-hours=0.02"], "--max-retries", marks=pytest.mark.slow
        ),
        pytest.param(["hangs,1 ACTIVE"], TWO_WORKERS, "ended with status 1", marks=pytest.mark.slow),
        (["hangs ACTIVE"], ["--max-hours=0.001"], "--max-hours"),
    ],
)
def test_a_failure_is_not_tried_again_and_leaves_no_tpu(cloud, fates, flags, message):
    status, _, err = cloud.run([*fates, "0 ACTIVE"], *flags)
    assert (status, cloud.count("create"), cloud.held) == (1, len(fates), False)
    assert message in err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "cause"),
    [
        ("hangs,reboots", "has rebooted"),
        ("134,replaced", "has rebooted"),
        ("2,killed", "stopped from outside"),
        ("75,75", "stopped from outside"),
    ],
)
def test_a_job_that_maintenance_ends_resumes_on_every_worker_of_the_same_slice(cloud, first, cause):
    status, _, err = cloud.run([f"{first}/0,0 ACTIVE"], *TWO_WORKERS)
    assert (status, cloud.count("create"), cloud.held, cause in err) == (0, 1, False, True), err
    assert cloud.lines("ran") == [[*TRAIN, "--stopped-status=75"]] * 4


@pytest.mark.slow
def test_a_worker_that_does_not_come_back_gets_a_new_slice(cloud, monkeypatch):
    monkeypatch.setattr("supervisor._AWAY_SECONDS", 0.5)
    status, _, err = cloud.run(["hangs,vanishes ACTIVE", "0,0 ACTIVE"], *TWO_WORKERS)
    assert (status, cloud.count("create"), cloud.held, "not come back" in err) == (0, 2, False, True), err


def test_workers_that_never_answer_are_not_asked_for_again(cloud):
    (cloud.folder / "firewall").touch()
    status, _, err = cloud.run(["0 ACTIVE"] * 2, "--poll-seconds=0")
    assert (status, cloud.count("create"), cloud.held, "lets ssh in" in err) == (1, 1, False, True), err


@pytest.fixture
def keys(cloud, monkeypatch):
    """Starts an agent that holds somebody's other key, and gives a function that makes gcloud's."""
    if not shutil.which("ssh-agent"):
        pytest.skip("needs OpenSSH")

    def make(name="google_compute_engine", passphrase="", in_agent=False):
        key = cloud.folder / ".ssh" / name
        key.parent.mkdir(exist_ok=True)
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        if in_agent:
            subprocess.run(["ssh-add", "-q", key], check=True)
        subprocess.run(["ssh-keygen", "-q", "-p", "-a", "1", "-P", "", "-N", passphrase, "-f", key], check=True)
        return key

    monkeypatch.chdir(cloud.folder)  # A socket's path must be short.
    monkeypatch.setenv("SSH_AUTH_SOCK", "agent")
    with subprocess.Popen(["ssh-agent", "-D", "-a", "agent"], stdout=subprocess.PIPE) as agent:
        try:
            agent.stdout.readline()
            make("other", in_agent=True)
            yield make
        finally:
            agent.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, {}, {"passphrase": "open sesame", "in_agent": True}])
def test_an_agent_with_other_keys_does_not_lose_the_slice(cloud, keys, key):
    if key is not None:
        keys(**key)
    status, _, err = cloud.run(["0,0 ACTIVE"], *TWO_WORKERS)
    assert (status, "SSH_AUTH_SOCK" in os.environ) == (0, bool(key)), err


def test_a_key_that_would_fail_is_refused_before_the_queue(cloud, keys):
    key = keys(passphrase="open sesame")
    status, _, err = cloud.run(["0 ACTIVE"])
    assert (status, f"ssh-add {key}" in err) == (2, True)
    key.unlink()
    status, _, err = cloud.run(["0 ACTIVE"])
    assert (status, "Only one of" in err, (cloud.folder / "calls").exists()) == (2, True, False)


def test_ctrl_c_tears_down(cloud, monkeypatch):
    def interrupt_a_poll(seconds):
        if seconds == 0.2:
            raise KeyboardInterrupt

    monkeypatch.setattr("time.sleep", interrupt_a_poll)
    assert (cloud.run(["never WAITING_FOR_RESOURCES"])[0], cloud.count("create"), cloud.held) == (130, 1, False)


def test_a_closed_terminal_does_not_stop_the_teardown(cloud, monkeypatch):
    def hang_up(*_, **__):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr("job.print", hang_up, raising=False)
    assert (cloud.run(["never FAILED"])[0], cloud.count("create"), cloud.held) == (1, 1, False)


def test_the_request_carries_its_own_limits_which_a_reboot_does_not_renew(launch, tmp_path):
    [create] = [line for line in dry_run(launch, "--max-hours=1", "--max-queue-hours=2") if "create" in line]
    assert "--valid-until-duration=7200s" in create
    [script] = [word.split("=", 2)[2] for word in create if word.startswith("--metadata=startup-script=")]

    def boot(now):
        stand_ins = f'date() {{ echo {now}; }}; sleep() {{ echo $1 >&3; }}; gcloud() {{ echo "$3 $4" >&3; }}; exec 3>&1'
        return subprocess.check_output(["bash", "-c", f"{stand_ins}; {script.replace('/var/tmp', '.')}"], cwd=tmp_path)

    assert (boot(1000), boot(4000)) == (b"5400\nqueued-resources delete\n", b"2400\nqueued-resources delete\n")


@pytest.mark.parametrize("verb", ["add", "update"])
def test_a_command_that_trains_a_run_further_is_told_how_to_stop_and_shares_its_name(launch, verb):
    def name_and_script(words):
        lines = dry_run(launch, words=words)
        return next(line[5] for line in lines if "create" in line), " ".join(map(" ".join, lines))

    trained, _ = name_and_script(TRAIN)
    name, script = name_and_script([verb, "gs://b/run", "--corpus=gs://b/news"])
    assert (name, f"ring {verb} gs://b/run --corpus=gs://b/news --stopped-status=75" in script) == (trained, True)


def test_a_tpu_that_cannot_be_deleted_is_reported(cloud):
    (cloud.folder / "undeletable").touch()
    status, _, err = cloud.run(["never FAILED"], "--poll-seconds=0")
    assert (status, "MAY STILL BE BILLED" in err) == (1, True)


def test_another_launchs_tpu_is_left_alone(cloud):
    (cloud.folder / "name").write_text("mine")
    assert (cloud.run(["0 ACTIVE"], "--name=mine")[0], cloud.count("delete"), cloud.held) == (2, 0, True)


def test_a_sweep_runs_in_turn_on_one_slice(cloud):
    assert cloud.run(["0 ACTIVE"], "--sweep=SFT.epochs = [1, 2]")[0] == 0
    runs = [arguments.parse(words) for words in cloud.lines("ran")]
    assert [(run.out, run.start_from) for run in runs] == [
        ("gs://b/run/cpt", None),
        ("gs://b/run/SFT.epochs-1", "gs://b/run/cpt:cpt"),
        ("gs://b/run/SFT.epochs-2", "gs://b/run/cpt:cpt"),
    ]


def test_a_gin_file_on_this_machine_arrives_as_its_bindings(cloud, tmp_path):
    (tmp_path / "mine.gin").write_text("include 'runs/paper.gin'\nRATE = 0.5\nCPT.learning_rate = %RATE\n")
    words = [*TRAIN, "--gin_file", str(tmp_path / "mine.gin"), "--gin.RATE=0.25", "--gin.MESH={'fsdp': 4}"]
    assert cloud.run(["0 ACTIVE"], words=words)[0] == 0
    typed, arrived = arguments.parse(words), arguments.parse(cloud.lines("ran")[0])
    assert configure([], arrived.gin_params) == configure(typed.gin_files, typed.gin_params)
    assert not arrived.gin_files


def test_a_local_corpus_is_prepared_before_a_tpu_is_asked_for(launch, program, inputs, tmp_path):
    lines = dry_run(launch, words=[*TRAIN, "--corpus", str(inputs["corpus"]), "--stages", "cpt"])
    [preparing] = [line for line in lines if line[0] == "ring"]
    assert (arguments.parse(preparing[1:]).corpus, preparing[-1]) == (str(inputs["corpus"]), "--out=gs://b/run-data")
    assert lines.index(preparing) < next(index for index, line in enumerate(lines) if "create" in line)
    [start] = [word for line in lines for word in line if "bin/ring train" in word]
    assert ("--data=gs://b/run-data" in start, "--corpus" in start) == (True, False)
    assert not (tmp_path / "contacted").exists()


def test_data_from_an_earlier_launch_is_never_replaced(launch, streams, inputs, tmp_path):
    from job import Command
    from remote import prepare_here

    report = pathlib.Path(streams.data.folder, "report.json")
    written = report.stat().st_mtime_ns
    preparation = Command(("prepare", f"--corpus={inputs['corpus']}", f"--out={report.parent}"))
    prepare_here(preparation)
    (tmp_path / "edited.txt").write_text("Another text.")
    with pytest.raises(RingError, match="not prepared from this --corpus"):
        prepare_here(preparation.plus(f"--corpus={tmp_path / 'edited.txt'}"))
    assert report.stat().st_mtime_ns == written


@pytest.mark.parametrize(
    ("flags", "words", "message"),
    [
        ([], ["--out", "runs/x"], "lost with it"),
        ([], ["--gin.CPT.epoch=3"], "no setting 'epoch'"),
        ([], ["--general", "mine.jsonl"], "on this machine"),
        ([], ["--base", "./model"], "on this machine"),
        ([], ["--epochs=3"], "--epochs"),
        ([], ["--out", "gs://b/"], "gs://BUCKET/FOLDER"),
        ([], ["--out", "gcs://b/run"], "gs://BUCKET/FOLDER"),
        ([], ["--stages=sft,rll"], "--stages takes"),
        ([], ["--gin.MESH={'fsdp': 5}"], "4 devices"),
        (["--tpu=v5e-16"], ["--gin.Teacher.kind=base"], "Add --prepare"),
        (["--tpu=tpu7x-8"], [], "launch/gke.py"),
        (["--tpu=v5e-12"], [], "sizes of v5e"),
        (["--commit=no-such-thing"], [], "not a commit"),
        (["--sweep=SFT.epochs = 3"], [], "list of values"),
        (["--sweep=SFT.epochs = [1, 'x']"], [], "SFT.epochs must be"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_contacted(launch, program, tmp_path, flags, words, message):
    status, out, err = launch("gcloud.py", *PLACE, *flags, "--", *TRAIN, *words)
    assert (status, out, (tmp_path / "contacted").exists()) == (2, "", False)
    assert message in err


PARSE = """
import json, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/third_party"]
from googlecloudsdk import gcloud_main
parser = gcloud_main.CreateCLI([]).top_element._parser
for words in json.load(sys.stdin):
    try:
        print(json.dumps(getattr(parser.parse_args(words), "command", None)))
    except (Exception, SystemExit):
        print(json.dumps("refused"))

from googlecloudsdk.core.resource import resource_printer
from googlecloudsdk.generated_clients.apis.tpu.v2 import tpu_v2_messages as api
failed = api.FailedData(error=api.Status(message="No quota."))
state = api.QueuedResourceState(state=api.QueuedResourceState.StateValueValuesEnum.FAILED, failedData=failed)
resource_printer.Print(api.QueuedResource(name="n", state=state), sys.argv[2], out=open(sys.argv[3], "w"), single=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("gcloud"), reason="needs the Google Cloud CLI, which .ci/run installs")
def test_gclouds_own_parser_takes_every_command_and_its_printer_gives_a_failures_reason(launch, tmp_path, monkeypatch):
    commands = [line[1:] for line in dry_run(launch, "--spot") if line[0] == "gcloud"]
    [deletion] = [command for command in commands if "delete" in command]
    commands += [[*deletion, "--async"], [*deletion, "--no-such-flag"]]
    [form] = [
        word.removeprefix("--format=") for one in commands if "describe" in one for word in one if "format" in word
    ]
    library = pathlib.Path(shutil.which("gcloud")).resolve().parents[1] / "lib"
    parsed = subprocess.check_output(
        [os.environ.get("CLOUDSDK_PYTHON", sys.executable), "-c", PARSE, library, form, tmp_path / "described"],
        input=json.dumps(commands),
        text=True,
        env=os.environ | {"CLOUDSDK_CONFIG": str(tmp_path)},
    )
    scripts = [next((w.partition("=")[2] for w in words if w.startswith("--command=")), None) for words in commands]
    assert [json.loads(line) for line in parsed.splitlines()] == [*scripts[:-1], "refused"]

    from supervisor import Failed, Supervisor

    monkeypatch.setattr("supervisor._output", lambda _: (tmp_path / "described").read_text())
    with pytest.raises(Failed, match=r"FAILED\. No quota"):
        Supervisor(argparse.Namespace(describe=list), argparse.Namespace(max_hours=1, poll_seconds=0))._state()
