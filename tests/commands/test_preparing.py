"""`ring prepare` on folders as people have them."""

import pytest

from ring_jax.cli.main import main
from ring_jax.errors import RingError
from ring_jax.training import preparing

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
