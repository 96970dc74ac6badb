import pytest
from hypothesis import given
from hypothesis import strategies as st

from ring_jax.corpus.text import quotes

CODE = "```sh\nquill build --all\n\nquill ship  # Twice. Or more.\nquill rest\n```"
MANUAL = f"It is new. It is quick. Ship it like this:\n\n{CODE}\n\nPass `--dry-run now` to try (it is safe)."
STEPS = "To moor:\n\n1. Slow down.\n2. Throw the line.\n3. Lower the ramp."
LIMITS = "- `max_keepalive`, or None (default 20)\n- `max_connections`, or None (default 100)"


def widened(how, text, pointed_at):
    start = text.index(pointed_at)
    return text[slice(*how(text, start, start + len(pointed_at)))]


@pytest.mark.parametrize(
    ("text", "pointed_at", "quoted"),
    [
        (MANUAL, "dry", "--dry-run now"),
        (MANUAL, "now` to try", "`--dry-run now` to try"),
        (MANUAL, "safe).", "safe"),
        (MANUAL, "try (it is safe).", "try (it is safe)"),
        (LIMITS, "00)", "100"),
        ("It weighs 1,250.5 tons.", "250", "1,250.5"),
        ("It binds ::1 first.", "::1", "::1"),
        ('It is "Blue Salt", from the U.S.', 'Blue Salt",', "Blue Salt"),
        ('It is "Blue Salt", from the U.S.', "U.S.", "U.S."),
    ],
)
def test_a_fact_has_no_loose_ends(text, pointed_at, quoted):
    assert widened(quotes.as_fact, text, pointed_at) == quoted


@pytest.mark.parametrize(
    ("text", "pointed_at", "quoted"),
    [
        (MANUAL, "ship  #", f"Ship it like this:\n\n{CODE}"),
        (MANUAL, "Ship it", f"Ship it like this:\n\n{CODE}"),
        (MANUAL, "quick", "It is quick."),
        (f"It floats. {STEPS}\n\nThen rest.", "Throw", STEPS),
        (LIMITS, "100", LIMITS.splitlines()[1]),
        ("Run:\r\n```\r\nquill a\r\n```\r\nIt takes port 63.", "63", "It takes port 63."),
        ("````md\n```\nx\n```\n````\nDone.", "x", "````md\n```\nx\n```\n````"),
    ],
)
def test_code_and_steps_come_whole_with_their_introduction(text, pointed_at, quoted):
    assert widened(quotes.as_passage, text, pointed_at) == quoted


def test_a_block_that_was_cut_between_units_gets_its_fence_back():
    assert quotes.fenced("Run:\n```sh\nquill a") == "Run:\n```sh\nquill a\n```"
    assert quotes.fenced("quill b\n```") == "```\nquill b\n```"
    assert quotes.fenced(CODE) == CODE


def test_a_long_quotation_is_found_again_from_its_first_and_last_words():
    quotation = MANUAL[MANUAL.index("Ship") : MANUAL.index("safe") + 4]
    assert len(quotes.elided(quotation)) < len(quotation) / 2
    assert MANUAL[slice(*quotes.expanded(quotes.elided(quotation), MANUAL))] == quotation
    assert quotes.expanded("Sail it like that ... is safe", MANUAL) is None


PIECES = ["```\n", "\n```", "`", "\n", " ", "Orvale", "in 1742", "\n- ", "(", ")", ". ", "盐", "is a salt,"]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=12).map("".join).map(str.strip).filter(bool), st.data())
def test_a_quotation_lies_in_its_text_and_never_ends_inside_a_word(text, data):
    start = data.draw(st.integers(0, len(text) - 1))
    end = data.draw(st.integers(start + 1, len(text)))
    for how in (quotes.as_fact, quotes.as_passage):
        span = how(text, start, end)
        assert 0 <= span[0] < span[1] <= len(text)
        assert not any(quotes.splits_word(text, at) for at in span)
