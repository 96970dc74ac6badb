import pytest

from ring_jax.answering.grounding import ungrounded
from ring_jax.corpus.records import Unit

UNITS = [
    Unit("Quill", "Ida Marsh built 1,250 engines in Orvale. Pass `--dry-run` or set max_burn to 2.5."),
    Unit("Use", "```sh\nquill burn --moss\n```"),
]


@pytest.mark.parametrize(
    ("answer", "missing"),
    [
        ("The engines, 1250 of them, were built by Ida Marsh.", []),
        ("1. Set max_burn to 2.5.\n2. Run:\n```\nquill  burn --moss\n```", []),
        ("Ida Marsh built 250 engines.", ["250"]),
        ("It is 2 or five.", ["2", "five"]),
        ("They were built by Ida Moor in Orvale.", ["Moor"]),
        ("Pass `--wet-run`, or set max_heat.", ["--wet-run", "max_heat"]),
        ("```\nquill burn --peat\n```", ["quill burn --peat"]),
    ],
)
def test_each_number_name_and_piece_of_code_must_stand_in_a_passage(chat, answer, missing):
    assert ungrounded(answer, UNITS, chat) == missing
