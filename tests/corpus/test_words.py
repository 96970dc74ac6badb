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


@pytest.mark.parametrize(
    ("asked", "right", "wrong"),
    [
        ("F# tools", "The F# tools are new.", "The F tools are new."),
        ("C++", "It is in C++.", "It is in C#."),
        ("pool size", "Set pool_size to 4.", "Set timeout to 4."),
        ("read file", "Call readFileSync once.", "Call open once."),
        ("WHO report", "The WHO report is out.", "The UN report is out."),
        ("May fair", "The May fair is small.", "The July fair is small."),
        ("2500", "It weighs 2,500 tons.", "It weighs 25 tons."),
        ("학교", "학교에서 만나요.", "공원에서 만나요."),
        ("กาแฟ", "เขาดื่มกาแฟทุกเช้า", "เขาดื่มน้ำทุกเช้า"),
        ("मिल", "यह मिल है", "यह माल है"),
    ],
)
def test_the_right_text_shares_more_words(asked, right, wrong):
    assert len({*terms(asked)} & {*terms(right)}) > len({*terms(asked)} & {*terms(wrong)})
