"""`ring share`, runs on the Hub, and damage to what answering reads."""

import hashlib
import http.server
import json
import shutil
import threading
import urllib.parse

import jax
import numpy as np
import pytest

import ring_jax
from ring_jax.model.base import Base
from ring_jax.run import base_model
from ring_jax.run.folder import RunFolder
from tests import processes, tiny
from tests.run.store_run import FOUND, STORED, TOKENS

COMMIT = "c0ffee" + "0" * 34
ENDPOINT = {"url": "http://127.0.0.1:9/v1", "model": "theirs"}


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(STORED / "format3.zip", tmp_path)
    return tmp_path


def change_json(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


def with_endpoints(fields):
    for name in ("asked", "settings"):
        fields[name] |= {"judge": ENDPOINT, "teacher": {"kind": "endpoint", "endpoint": ENDPOINT}}


def test_a_shared_run_answers_alike_and_holds_no_text_path_or_endpoint(stored, ring):
    run, out, base = stored / "default", stored / "shared", stored / "base"
    change_json(run / "run.json", with_endpoints)
    change_json(run / "run.json", lambda fields: fields["base"].update(name=str(base)))
    status, _, err = ring("share", run, out)
    assert (status, "--base" in err) == (0, True)
    held = b"".join(
        str(file.relative_to(out)).encode() + file.read_bytes() for file in out.rglob("*") if file.is_file()
    )
    assert not [word for word in ("copper", "wells", "optimizer", "127.0.0.1", str(stored)) if word.encode() in held]
    own, shared = (ring_jax.load(one, base=base).ask_all([*FOUND], width=1) for one in (run, out))
    assert own == shared and [answer.source for answer in shared] == [*FOUND.values()]
    assert ring("share", run, out)[0] == 2


def test_an_empty_folder_is_filled_where_it_stands(stored):
    """A mount point cannot be replaced."""
    (out := stored / "mount").mkdir()
    (out / "lost+found").mkdir()
    before = out.stat().st_ino
    ring_jax.export(stored / "run", out, base=stored / "base", seconds=0)
    assert (out.stat().st_ino, (out / "config.json").exists(), [*out.glob(".*")]) == (before, True, [])


class Hub(http.server.BaseHTTPRequestHandler):
    """Stands in for the Hugging Face Hub, with the one repository team/docs."""

    def do_GET(self):
        root, path = self.server.root, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        files = {str(file.relative_to(root)): file.read_bytes() for file in root.rglob("*") if file.is_file()}
        body = None
        if path.startswith("/api/models/team/docs/tree/"):
            body = json.dumps([{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files])
        elif path.startswith("/api/models/team/docs"):
            body = json.dumps({"id": "team/docs", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})
        elif path.startswith("/team/docs/resolve/"):
            body = files.get(name := path.split("/", 5)[5])
            self.server.fetched.add(name)
        self.send_response(404 if body is None else 200)
        body = body.encode() if isinstance(body, str) else body or b""
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_repository_is_asked_by_its_name_and_none_of_its_code_is_fetched(stored, monkeypatch):
    ring_jax.share(stored / "default", stored / "repository")
    for name in ("modeling.py", "config.gin", "weights.pkl"):
        (stored / "repository" / name).write_text("import this_would_fail")
    monkeypatch.chdir(stored)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.root, hub.fetched = stored / "repository", set()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(stored / "hub")}
        variables["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"
        asked = ["ask", "team/docs", "Which wells hum?", "--json", "--base", stored / "base", "--gin.Search.width=1"]
        with processes.started(asked, **variables) as one, processes.started(["info", "team/typo"], **variables) as two:
            (status, out, err), missing = processes.ended(one), processes.ended(two)
        hub.shutdown()
    assert status == 0 and json.loads(out)["source"] == "more:ash", err
    assert missing[0] == 2 and "no folder team/typo" in missing[2] and "Traceback" not in missing[2]
    assert "run.json" in hub.fetched and not {"modeling.py", "config.gin", "weights.pkl"} & hub.fetched


def test_a_moved_base_is_remembered_outside_the_run(stored):
    folder = RunFolder.at(stored / "run")
    change_json(folder.manifest_file, lambda fields: fields["base"].update(name=str(stored / "gone")))
    before = folder.manifest_file.read_text()
    with pytest.raises(ring_jax.RingError, match="no longer at"):
        base_model.stored_base(folder)
    assert base_model.stored_base(folder, stored / "base") == base_model.stored_base(folder)
    assert folder.manifest_file.read_text() == before


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("config.json", {"rms_norm_eps": 1e-3}, "config.norm_epsilon"),
        ("tokenizer_config.json", {"chat_template": tiny.TEMPLATE.replace("Hi", "Ho")}, "chat template"),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "tokenizer"),
        ("config.json", {"transformers_version": "9", "rms_norm_eps": 1e-6}, None),
    ],
)
def test_a_base_that_would_compute_something_else_is_refused(stored, file, change, named):
    change_json(stored / "base" / file, lambda fields: fields.update(change))
    if named:
        with pytest.raises(ring_jax.RingError, match=f"differs in its .*{named}"):
            base_model.stored_base(RunFolder.at(stored / "run"), stored / "base")
    else:
        assert base_model.stored_base(RunFolder.at(stored / "run"), stored / "base") == Base.find(stored / "base")


def test_any_change_to_a_file_that_answering_reads_is_noticed(stored):
    for run in (stored / "run", stored / "default"):
        ring_jax.share(run, out := run.with_name(f"{run.name}-shared"))
        small = [file for file in out.rglob("*") if file.suffix in (".npz", ".npy", ".json")]
        small = [file for file in small if file != out / "run.json"]
        assert len(small) >= 5
        for file in small:
            content = file.read_bytes()
            for damage in (file.unlink, lambda: file.write_bytes(content + b" ")):  # noqa: B023
                damage()
                with pytest.raises(ring_jax.RingError, match="missing or damaged"):
                    ring_jax.load(out, base=stored / "base")
            file.write_bytes(content)


def test_a_released_run_has_no_sums_and_its_router_rows_are_still_checked(tmp_path):
    shutil.unpack_archive(STORED / "format2.zip", tmp_path)
    file = tmp_path / "run/added/1/router_rows.npy"
    for damage in (lambda: np.save(file, np.load(file) * np.nan), file.unlink):
        damage()
        with pytest.raises(ring_jax.RingError, match=r"router_rows\.npy is missing or damaged"):
            ring_jax.load(tmp_path / "run", base=tmp_path / "base").logits(TOKENS)


def test_train_restores_a_damaged_catalog_from_the_data(addressed, corpus, base_folder, tmp_path, capsys):
    run = shutil.copytree(addressed.folder.root, tmp_path / "run")
    (run / "corpora/main/catalog.npz").write_bytes(b"PK")
    ring_jax.train(corpus, base_folder, run, gin_params=tiny.IN_TWO_EXPERTS)
    assert "Restoring it" in capsys.readouterr().err
    assert ring_jax.load(run).search("yellow hats", top=1)[0].source == "tarn"


def test_a_branch_never_calls_its_parents_endpoints(addressed, corpus, tmp_path, capsys, monkeypatch):
    run = shutil.copytree(addressed.folder.root, tmp_path / "run")
    change_json(run / "run.json", with_endpoints)
    monkeypatch.setattr("ring_jax.endpoint.client.Client.__init__", lambda *_: pytest.fail("It was called."))
    branch = ring_jax.train(corpus, out=tmp_path / "branch", start_from=f"{run}:rl")
    assert (branch.settings.judge, branch.settings.teacher.endpoint) == (None, None)
    assert "judge is not inherited" in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["cut short", "flipped", "deleted"])
@pytest.mark.parametrize("released", [False, True])
def test_a_damaged_checkpoint_is_neither_shared_nor_passed_over(addressed, stored, ring, damage, released):
    run = stored / "default" if released else shutil.copytree(addressed.folder.root, stored / "new")
    base = ["--base", stored / "base"] if released else []
    largest = max((run / "checkpoints/rl").rglob("*/d/*"), key=lambda file: file.stat().st_size)
    content = largest.read_bytes()
    if damage == "deleted":
        shutil.rmtree(run / "checkpoints/rl"), shutil.rmtree(run / "checkpoints/sft")
    else:
        middle = len(content) // 2
        largest.write_bytes(content[:middle] + (b"" if damage == "cut short" else bytes(64) + content[middle + 64 :]))
    for words in (["share", run, stored / "out"], ["ask", run, "Who eats copper?", *base]):
        status, _, err = ring(*words)
        assert (status, "checkpoint" in err, (stored / "out").exists()) == (2, True, False)
    assert ring("search", run, "Who eats copper?", "--stage=cpt", *base)[0] == 0


def test_what_an_earlier_upload_left_behind_is_not_loaded(addressed, base_folder, tmp_path):
    ring_jax.share(addressed.folder.root, out := tmp_path / "repository")
    [named], [other] = (out / "checkpoints/rl").iterdir(), (out / "checkpoints/sft").iterdir()
    shutil.copytree(other, named.with_name("9999"))
    assert jax.tree.all(
        jax.tree.map(
            np.array_equal,
            ring_jax.load(out, base=base_folder).memories[0].address_table,
            addressed.memories[0].address_table,
        )
    )
    ring_jax.share(out, tmp_path / "again")
    assert not [*(tmp_path / "again").rglob("9999")]
    shutil.rmtree(named)
    shutil.copytree(other, named)
    with pytest.raises(ring_jax.RingError, match="is damaged"):
        ring_jax.load(out)
