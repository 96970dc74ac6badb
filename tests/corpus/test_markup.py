import pytest
from hypothesis import given
from hypothesis import strategies as st

from ring_jax.corpus.records import Unit
from ring_jax.corpus.text import markup

PIECES = ["<retrieval>", "</retrieval>", "<answer>", "</answer>", '"', "\\", "\n", '", "content": "', "盐", "a", " "]
texts = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
WHOLE = markup.LEAD_IN + markup.retrieval_block(Unit("T", "C")) + markup.answer_block("A")


@given(texts, texts, texts)
def test_tags_in_a_users_text_are_not_markup(title, content, answer):
    unit = Unit(title, content)
    text = markup.LEAD_IN + markup.retrieval_block(unit) + markup.answer_block(answer)
    assert markup.parse(text) == markup.Response(True, unit, answer.strip(), True)


def test_no_unfinished_response_is_well_formed():
    assert not any(markup.parse(WHOLE[:end]).well_formed for end in range(len(WHOLE)))


@pytest.mark.parametrize("text", [WHOLE + " more", WHOLE + WHOLE, WHOLE.replace('"}', ""), "<answer> A </answer>"])
def test_a_broken_response_is_not_well_formed(text):
    assert not markup.parse(text).well_formed


def test_a_tag_inside_a_general_response_is_text():
    text = 'Write <retrieval> {"title": "X", "content": "Y"} </retrieval> to search.'
    assert markup.parse(text) == markup.Response(False, None, text, False)


@given(st.lists(st.sampled_from([*PIECES, markup.LEAD_IN, ' {"title": "', "\\ud800", '"}']), max_size=12).map("".join))
def test_any_response_parses_to_printable_text(text):
    response = markup.parse(text)
    assert response.searched or (response.evidence, response.answer, response.well_formed) == (
        None,
        text.strip(),
        False,
    )
    assert not response.evidence or response.evidence.text.encode()
