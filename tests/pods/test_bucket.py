"""A run on gs:// paths, against an emulator on loopback."""

import json
import pathlib
import signal
import subprocess
import sys

import httpx
import jax
import numpy as np
import pytest

import ring_jax
from tests import tiny
from tests.processes import ended, environment, events, free_port, hosts, started, wait_for, weights

pytestmark = pytest.mark.slow

SHORT_LEASE = (
    "import sys; from ring_jax.run import lease; from ring_jax.cli.main import main; "
    "lease.LEASE_SECONDS = 12; sys.exit(main())"
)
# So that the first writer is still there however long the second takes to start.
HANGING = (
    "import time; from ring_jax.training.monitor import Monitor; "
    "Monitor.step_done = lambda _, step, __: step == 2 and time.sleep(600); "
)
# One process for many commands, which spares importing and compiling for each.
IN_TURN = (
    "import json, sys; from ring_jax.cli.main import main; "
    "sys.exit(any(main(json.loads(words)) for words in sys.argv[1:]))"
)
FETCHING = "import sys, ring_jax.model.base as base\nfor name in sys.stdin: print(base.Base.fetch(name.strip()).folder)"


class Bucket:
    def __init__(self, url):
        self.http = httpx.Client(base_url=url)
        # Every client is sent to the emulator, and given credentials that need no metadata server.
        self.variables = {
            "STORAGE_EMULATOR_HOST": url,
            "FSSPEC_GCS": json.dumps({"token": "anon"}),
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "TENSORSTORE_GCS_HTTP_URL": url,
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": "/nonexistent",
        }

    def names(self):
        return [item["name"] for item in self.http.get("/storage/v1/b/bucket/o").json().get("items", [])]

    def put(self, name, file):
        params = {"uploadType": "media", "name": name}
        self.http.post("/upload/storage/v1/b/bucket/o", params=params, content=file.read_bytes()).raise_for_status()

    def download(self, folder):
        for name in (name for name in self.names() if not name.endswith("/")):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.http.get(f"/bucket/{name}").raise_for_status().content)

    def ring(self, *words, before=""):
        return started(words, program=("-c", before + SHORT_LEASE), **self.variables)


@pytest.fixture
def bucket(monkeypatch):
    from gcp_storage_emulator.handlers import objects
    from gcp_storage_emulator.server import create_server

    def download(request, response, storage, *args, plain=objects.download, **options):
        """Cloud Storage sends this header and the emulator does not. TensorStore needs it to rewrite a manifest."""
        plain(request, response, storage, *args, **options)
        if response.status < 300:
            found = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
            response["x-goog-generation"] = found["generation"]

    monkeypatch.setattr(objects, "download", download)
    port = free_port()
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    server.start()
    yield Bucket(f"http://127.0.0.1:{port}")
    server.stop()


def test_a_run_in_a_bucket_keeps_out_a_second_writer_and_outlives_a_kill(
    bucket, words, inputs, undisturbed, base, tmp_path
):
    bucket.put("corpus.jsonl", inputs["corpus"])
    command = words("gs://bucket/run", "--corpus=gs://bucket/corpus.jsonl")
    with bucket.ring(*command, "--gin.Checkpointing.steps=1", before=HANGING) as first:
        wait_for(lambda: "run/checkpoints/cpt/1/commit_success.txt" in bucket.names(), first)
        with bucket.ring(*command) as second:
            status, _, err = ended(second)
        assert (status, "Another process" in err) == (2, True), err
        first.kill()
        assert ended(first)[0] == -signal.SIGKILL
    with bucket.ring(*command) as third:
        status, _, err = ended(third)
    assert (status, "Resuming CPT from step 1" in err) == (0, True), err
    with bucket.ring("ask", "gs://bucket/run", "--json", "--gin.Search.max_general_tokens=2", "Why?") as asking:
        assert json.loads(ended(asking)[1])["question"] == "Why?"

    assert [name for name in bucket.names() if "writer.lock" in name] == ["run/writer.lock/used"]
    bucket.download(tmp_path)
    np.testing.assert_array_equal(weights(tmp_path / "run", base), weights(undisturbed, base))
    assert events(tmp_path / "run/logs/rl", "loss") == events(undisturbed / "logs/rl", "loss")


def test_two_hosts_train_add_update_and_forget_in_a_bucket(bucket, base_folder, inputs, tmp_path, monkeypatch):
    for file in base_folder.iterdir():
        bucket.put(f"base/{file.name}", file)
    edited = tmp_path / "edited.jsonl"
    edited.write_text(inputs["corpus"].read_text().replace("blue salt", "moss"))
    bucket.put("edited.jsonl", edited)
    bucket.put("more.jsonl", tiny.write_jsonl(tmp_path / "a.jsonl", [{"id": "ash", "text": "Ash wells hum."}]))
    run, settings = "gs://bucket/run", [f"--gin_param={param}" for param in tiny.IN_TWO_EXPERTS]
    changing = [
        ["train", f"--corpus={inputs['corpus']}", "--base=gs://bucket/base", f"--out={run}", *settings],
        [
            "add",
            run,
            "--corpus=gs://bucket/more.jsonl",
            "--name=more",
            "--gin.CPT.steps=2",
            "--gin.Addressing.repair_steps=0",
        ],
        ["update", run, "--corpus=gs://bucket/edited.jsonl"],
        ["forget", run, "--document=quill"],
    ]
    commands = [*map(json.dumps, [*changing, ["forget", run, "more"]])]
    with hosts(commands, commands, program=("-c", IN_TURN), **bucket.variables) as both:
        (status, out, err), other = map(ended, both)
    assert (status, other[0]) == (0, 0), err + other[2]
    assert "word for word: 4 of 4 units" in err
    assert ("changed orvale" in " ".join(out.split()), "orvale" in other[1]) == (True, False)
    with bucket.ring("share", run, "gs://bucket/shared") as sharing:
        status, _, err = ended(sharing)
    assert status == 0, err

    bucket.download(tmp_path)
    assert [len([*(tmp_path / "run" / name).iterdir()]) for name in ("corpora", "added")] == [1, 1]
    assert [path.name for path in tmp_path.glob("run/writer.lock/*")] == ["used"]
    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: first)  # Eight take longer to compile for.
    shared = ring_jax.load(tmp_path / "shared", base=base_folder)
    assert shared.expert_names == ("main", "main")
    found = shared.search("Orvale mines, Brindle moths, Quill engines", hops=1)
    assert {one.source: one.content for one in found} == {
        "orvale": "Orvale mines moss. Its ferry leaves at dawn.",
        "brindle": tiny.DOCUMENTS["Brindle"],
    }


def test_the_copy_of_a_base_model_follows_the_bucket(bucket, tmp_path):
    def put(name, text):
        (tmp_path / name).write_text(text)
        bucket.put(f"base/{name}", tmp_path / name)

    def fetched():
        print("gs://bucket/base", file=process.stdin, flush=True)
        return pathlib.Path(process.stdout.readline().strip())

    put("model.safetensors", "first")
    put("generation_config.json", "{}")
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment(**bucket.variables)}
    with subprocess.Popen([sys.executable, "-uc", FETCHING], text=True, **options) as process:
        copy = fetched() / "model.safetensors"
        inode = copy.stat().st_ino
        assert (fetched(), copy.read_text(), copy.stat().st_ino) == (copy.parent, "first", inode)  # Not copied again.

        put("model.safetensors", "later")
        assert (fetched() / copy.name).read_text() == "later"
        copy.write_text("wrong")
        assert (fetched() / copy.name).read_text() == "later"
        copy.unlink()
        assert (fetched() / copy.name).read_text() == "later"

        assert (copy.parent / "generation_config.json").exists()
        bucket.http.delete("/storage/v1/b/bucket/o/base%2Fgeneration_config.json").raise_for_status()
        assert not (fetched() / "generation_config.json").exists()
