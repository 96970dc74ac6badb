import os

import pytest

from ring_jax.console import say
from ring_jax.corpus import readers
from ring_jax.errors import RingError

STRAY = {
    "logo.png": b"\x89PNG",
    "_category_.json": '{"label": "Locks"}',
    "sidebars.json": '[{"items": [{"text": "Locks"}]}]',
    "versions.json": '["1.0"]',
    "tsconfig.json": '{\n// A remark.\n"strict": true}',
    "prices.csv": "gate,price\nNorth,3",
    "requirements-dev.txt": "# Pinned.\n-e .\nsphinx>=7\nfuro",
    "app/requirements.txt": "flask==3\r\n".encode("utf-16"),
    "node_modules/a/README.md": "Not ours.",
    "pointer.pdf": "oid sha256:0",
    "old.docx": b"\xd0\xcf\x11\xe0",
    "stub.rst": ".. include:: ../CHANGES.rst",
}


def test_what_is_no_document_is_skipped_and_listed(prepared, capsys):
    data = prepared(STRAY | {"a.md": "Text.", "visa/requirements.txt": "Bring a passport."})
    assert [unit.source for unit in data.units] == ["a.md", "visa/requirements.txt"]
    assert sorted(data.report["provenance"]["skipped_files"]) == sorted(STRAY)
    assert all(name in data.summary() for name in STRAY)
    assert "Warning: 12 of the 14 files" in capsys.readouterr().err
    prepared({"a.md": "Text.", "logo.png": ""})
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.jsonl", '{"words": "a"}\n{"text": "b"}', "line 1: no 'text'"),
        ("b.json", '[{"text": "a"}, {"te', "not valid JSON"),
        ("b.csv", 'text\n"a', "broken quoting"),
    ],
)
def test_a_broken_corpus_is_not_taken_for_a_stray_file(prepared, name, content, message):
    with pytest.raises(RingError, match=message):
        prepared({"a.md": "Text.", name: content})


def test_a_folder_of_nothing_but_stray_files_says_why(prepared):
    with pytest.raises(RingError, match=r"It has: words\. Give --field"):
        prepared({"a.jsonl": '{"words": "a"}'})


@pytest.mark.parametrize("pattern", ["", "**/*.md"])
def test_links_are_read_once(tmp_path, pattern):
    for name in ("docs/v2/a.md", "other/b.md", "beside.md"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("Text.")
    links = {
        "v2/loop": "..",
        "latest": "v2",
        "up": "..",
        "more": "../other",
        "gone.md": "nowhere",
        "self.md": "self.md",
    }
    for name, target in links.items():
        (tmp_path / "docs" / name).symlink_to(target)
    ids = [document.id for document in readers.read_documents(tmp_path / "docs" / pattern)]
    assert ids == ["more/b.md"] * (not pattern) + ["v2/a.md"]
    assert readers.checksum(tmp_path / "docs" / pattern)


def test_odd_names_are_read_and_printed_as_text(prepared, capsys):
    data = prepared({os.fsdecode(b"caf\xe9.md"): "Text.", "\x1b[2J\n.png": "", os.fsdecode(b"\xff.png"): ""})
    assert [unit.source for unit in data.units] == [r"caf\xe9.md"]
    assert r"\x1b[2J\n.png, \xff.png" in data.summary()
    say("a\x1b]0;b\x07\x9b\r\udce9\tc")
    assert r"a\x1b]0;b\x07\x9b\r\udce9" in capsys.readouterr().err
