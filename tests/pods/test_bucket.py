"""A run on gs:// paths, against an emulator on loopback."""

import json
import signal

import httpx
import numpy as np
import pytest

from tests.processes import ended, events, free_port, started, wait_for, weights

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
