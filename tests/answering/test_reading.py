import pytest

from ring_jax.answering.generation import Request, without_prompt
from ring_jax.corpus.records import Unit
from ring_jax.corpus.text.overlap import key_sentence

ORVALE = Unit("Orvale", "The ferry leaves at dawn. Blue salt is mined here. The mayor keeps bees.")


@pytest.mark.parametrize(
    ("question", "unit", "expected"),
    [
        ("What does Orvale's mayor keep?", ORVALE, "The mayor keeps bees."),
        ("渡船什么时候出发？", Unit("蓝盐镇", "镇长养蜜蜂。渡船每天黎明出发。"), "渡船每天黎明出发。"),
        ("What do walruses drink?", ORVALE, ""),
        ("What is mined?", Unit("Orvale", ""), ""),
    ],
)
def test_the_key_sentence(question, unit, expected):
    assert key_sentence(question, unit) == expected


def test_the_bonus_goes_to_the_letters_that_the_key_sentence_adds_to_the_question(chat):
    bonuses = Request("The mayor keeps", Unit("", "Ships sail. The mayor keeps 1,250 fox (蜜)."), 2).bonuses(chat)
    assert {chat.decode([token]).strip() for token in bonuses} <= {"f", "o", "x", "fo", "ox", "fox"}
    assert set(bonuses.values()) == {2}
    for request in (Request("Mayor?", ORVALE), Request("Mayor?", None, 2), Request("Walrus?", ORVALE, 2)):
        assert request.bonuses(chat) == {}


@pytest.mark.parametrize(
    "response", ["Bees.", "Answer from the passage above. Bees.", "Bees.\n\nAnswer from the passage above. Why?"]
)
def test_the_prompt_never_shows_in_an_answer(response):
    assert without_prompt(response) == "Bees."
