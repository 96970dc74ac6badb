import pytest

from ring_jax.corpus.records import Unit
from ring_jax.data.finding import question_words
from ring_jax.search.spelling import respelled

UNITS = [Unit("Australia", "Invoice INV100234 covers the chimney, the mass of ferries and an observatory.")]


@pytest.mark.parametrize("typed", ["obsevatory", "observatroy", "Observatiry", "obserrvatory"])
def test_one_slip_is_mended(chat, typed):
    assert respelled(chat, f"Where is the {typed}?", UNITS, {"chimny"}.__contains__) == "Where is the observatory?"


@pytest.mark.parametrize(
    "question",
    ["Is INV100243 paid?", "What of Austria?", "Which ferry?", "a obsvatry", "moss", "`obsevatory`", "chimny"],
)
def test_identifiers_other_words_and_words_that_the_model_knows_are_left(chat, question):
    assert respelled(chat, question, UNITS, {"chimny"}.__contains__) == question


def test_an_order_has_the_words_of_its_question():
    assert question_words("Please, can you tell me how to explain moss?") == question_words("how to explain moss")
    assert question_words("Explain") == ["explain"]
