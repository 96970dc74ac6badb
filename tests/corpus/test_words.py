import pytest

from ring_jax.corpus.text.words import terms


@pytest.mark.parametrize(
    "pair", [("INV100234", "INV100987"), ("Austria", "Australia"), ("AB-12-7", "AB-7-12"), ("10.0.1.2", "10.0.2.1")]
)
def test_words_that_only_look_alike_differ(pair):
    assert set(terms(pair[0])) != set(terms(pair[1]))


@pytest.mark.parametrize(
    "pair", [("Mining ferries", "mined the ferry"), ("Café", "cafe\u0301"), ("Gödel", "godel"), ("ＩＮＶ１２", "inv12")]
)
def test_endings_case_and_accents_do_not_matter(pair):
    assert terms(pair[0]) == terms(pair[1])


def test_the_cut_words_of_stored_runs_still_tell_identifiers_apart():
    assert terms("inventors INV100234", whole=False) == ["inven", "inv100234"]
