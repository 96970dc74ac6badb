"""`ring prepare` on folders as people have them, and a run that is older than the way they are read."""

import hashlib
import json
import shutil

import pytest

from ring_jax.cli.main import main
from ring_jax.commands.train.experiment import Experiment, Parent
from ring_jax.errors import RingError
from ring_jax.run.folder import RunFolder
from ring_jax.settings import Settings
from ring_jax.training import preparing
from tests.run.store_run import STORED

FAQ = "question,answer\nHow do I moor?,Slow down. Throw a line. Tie it. Pay the keeper.\n,Nobody asked.\n"


def test_a_faq_is_its_own_corpus_and_questions(tmp_path, capsys):
    (faq := tmp_path / "faq.csv").write_text(FAQ)
    given = ["--corpus", faq, "--questions", faq, "--field", "text=answer", "--out", tmp_path / "data"]
    assert main(["prepare", *map(str, given)]) == 0
    said = capsys.readouterr().out
    assert "Questions: 1 to train on" in said and "Questions dropped: 1 empty." in said


@pytest.mark.parametrize("corpus", ["", "*.jsonl", "**/*.md", "units.jsonl", ".."])
def test_out_is_never_a_part_of_the_corpus(tmp_path, corpus):
    for name in ("a.md", "units.jsonl"):
        (tmp_path / name).write_text('{"text": "Moor here."}')
    with pytest.raises(RingError, match="--out is inside --corpus"):
        preparing.checksums(tmp_path, corpus=tmp_path / corpus)
    assert preparing.checksums(tmp_path, corpus=tmp_path / "*.md") != preparing.checksums(
        tmp_path, corpus=tmp_path / "a.md"
    )


def test_an_older_run_and_its_branch_pass_over_the_formats_that_it_did(tmp_path):
    shutil.unpack_archive(STORED / "format2.zip", tmp_path)
    (docs := tmp_path / "docs").mkdir()
    (docs / "a.md").write_text("**Moor** here.")
    (docs / "b.rst").write_text("Not there.")
    checksum = hashlib.sha256(
        json.dumps([["a.md", hashlib.sha256(b"**Moor** here.").hexdigest()]]).encode()
    ).hexdigest()
    stored = json.loads((manifest := RunFolder.at(tmp_path / "run").manifest_file).read_text())
    stored["inputs"] |= {"corpus": checksum, "questions": None, "general": None}
    manifest.write_text(json.dumps(stored))
    asked = Settings.from_dict(stored["asked"]).updated({"data": vars(Settings().data)})
    given = {"settings": asked, "base": tmp_path / "base", "corpus": docs, "questions": None, "general": None}
    for name, parent in (("run", None), ("branch", Parent.parse(f"{tmp_path}/run:cpt"))):
        experiment = Experiment.check(out=tmp_path / name, parent=parent, stages=None, **given)
        data = preparing.prepare(docs, tmp_path / f"{name}-data", settings=experiment.settings)
        assert experiment.inputs["corpus"] == data.report["provenance"]["corpus"] == checksum
        assert [unit.content for unit in data.units] == ["**Moor** here."]
