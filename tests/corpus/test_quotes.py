import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ring_jax.corpus.questions.cloze import make_cloze

from ring_jax.corpus.records import Unit
from ring_jax.corpus.text.quotes import whole

CODE = "quill build --all\n\nquill ship  # Twice. Or more.\nquill rest"
MANUAL = (
    f"It is new. It is quick. Ship it like this:\n\n```sh\n{CODE}\n```\n\nPass `--dry-run now` to try (it is safe)."
)


@pytest.mark.parametrize(
    ("text", "pointed_at", "quoted"),
    [
        (MANUAL, "ship  #", CODE),
        (MANUAL, "this:\n\n```sh\nquill", CODE),
        (MANUAL, "dry", "--dry-run now"),
        (MANUAL, "now` to try", "`--dry-run now` to try"),
        (MANUAL, "safe).", "safe"),
        (MANUAL, "try (it is safe).", "try (it is safe)"),
        ("Run:\r\n```\r\nquill a\r\n```\r\nIt takes port 63.", "63", "63"),
        ("Ports\n~~~~~\nIt takes port 63.", "63", "63"),
        ("1. ```sh\n   quill a\n   ```\nIt takes port 63.", "63", "63"),
        ("quill a\nquill b\n```\nIt takes port 63.", "b", "quill a\nquill b"),
        ("```\nquill a\n```\nOr:\n```\nquill bb\n```", "a\n```\nOr:\n```\nquill bb", "quill bb"),
        ("It binds ::1 first.", "::1", "::1"),
        ("Run:\n~~~\nquill a\nquill b", "a", "quill a\nquill b"),
        ("````md\n```\nx\n```\n````\nDone.", "x", "```\nx\n```"),
        ('It is "Blue Salt", from the U.S.', 'Blue Salt",', "Blue Salt"),
        ('It is "Blue Salt", from the U.S.', "U.S.", "U.S."),
    ],
)
def test_code_is_quoted_whole_and_prose_without_loose_ends(text, pointed_at, quoted):
    start = text.index(pointed_at)
    assert text[slice(*whole(text, start, start + len(pointed_at)))] == quoted


PIECES = ["```\n", "\n```", "`", "\n", " ", "Orvale", "in 1742", " by Quill Works", "(", ")", ". ", "盐", "is a salt,"]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=12).map("".join).map(str.strip).filter(bool), st.data())
def test_a_cloze_and_a_quotation_always_lie_in_their_text(text, data):
    question, start, end = make_cloze(Unit("Title", text), np.random.default_rng(0))
    assert question.strip() and text[start:end].strip()
    start = data.draw(st.integers(0, len(text) - 1))
    start, end = whole(text, start, data.draw(st.integers(start + 1, len(text))))
    assert 0 <= start < end <= len(text)
