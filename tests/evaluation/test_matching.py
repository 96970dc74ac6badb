import collections
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ring_jax.evaluation.matching import exact_match, f1, has_answer, normalise, substring_overlap


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("  The Heron-Tower, a landmark!\n", "heron tower landmark"),
        ("STRASSE Straße", "strasse strasse"),
        ("1,200 or 3.5, then 1,2.", "1200 or 3.5 then 1 2"),
        ("建于１７４２年。", "建 于 1742 年"),
        ("हिन्दी भाषा", "हिन्दी भाषा"),
    ],
)
def test_normalise(text, words):
    assert normalise(text) == words


@pytest.mark.parametrize(
    ("response", "answers", "expected"),
    [
        ("It is in the Orrin Delta.", ["nowhere", "orrin delta"], True),
        ("Skarrow's granary", ["Skarrow"], True),
        ("about 1200 rafts", ["1,200"], True),
        ("首都是北京市", ["北京"], True),
        ("他用Python写的", ["python"], True),
        ("a party", ["art"], False),
        ("in 1742", ["17"], False),
        ("3.5 miles", ["5"], False),
        ("5,000 miles", ["5"], False),
        ("京北", ["北京"], False),
        ("anything", [], False),
        ("Hepatitis B", ["Hepatitis A"], False),
        ("hepatitis a spreads in water", ["Hepatitis A"], True),
        ("Once Upon A Tide", ["once upon a tide"], True),
        ("once upon a tide", ["Once Upon A Tide"], True),
        ("It is a heron.", ["A"], False),
        ("A heron.", ["A"], False),
        ("A is right.", ["A"], True),
        ("Take plan A.", ["a"], True),
        ("heron", ["A heron"], True),
        ("It fell to 12.", ["-12"], False),
        ("It fell to −12.", ["12"], False),
        ("It fell to (−12).", ["-12"], True),
        ("气温是-12度", ["12"], False),
        ("1710-1742, 1750 -1760, 1770年-1780年", ["1742"], True),
        ("1750 -1760", ["1760"], True),
        ("1770年-1780年", ["1780"], True),
        ("an F-16", ["16"], True),
        ("It made $-5.", ["5"], False),
        ("25", [".25"], False),
        ("0.25", [".25"], True),
        ("F", ["F#"], False),
        ("F#", ["F"], False),
        ("in C++17", ["C++"], True),
        ("Ctrl+C", ["ctrl + c"], True),
        ("type O+", ["O-"], False),
        ("type O-", ["O"], False),
        ("the U.K. Navy's", ["UK navy"], True),
        ("UK", ["U.K."], True),
        ("J.R. Vey", ["J. R. Vey"], True),
        ("cant", ["can’t"], True),
        ("co-op", ["coop"], True),
        ("co op", ["co-op"], True),
        ("no table", ["notable"], False),
        ("%", ["%"], True),
    ],
)
def test_has_answer_matches_whole_words(response, answers, expected):
    assert has_answer(response, answers) is expected


@pytest.mark.parametrize("answer", ["", "the", "?!"])
@pytest.mark.parametrize("score", [has_answer, exact_match, f1])
def test_an_answer_with_no_words_is_not_found_everywhere(score, answer):
    assert not score("", [answer])
    assert not score("the tower?!", [answer])


def squad_words(text):
    """What SQuAD 1.1's script does, step by step."""
    words = "".join(character for character in text.lower() if character not in string.punctuation).split()
    return [word for word in words if word not in ("a", "an", "the")]


phrases = st.lists(st.sampled_from([*"aAé5-.,'+ \n", "the ", " an", "tide", "ß"]), max_size=8).map("".join)


@given(phrases.filter(str.strip), phrases)
def test_exact_match_and_f1_are_squads(response, answer):
    said, gold = squad_words(response), squad_words(answer)
    assert exact_match(response, [answer]) == (said == gold)
    shared = sum((collections.Counter(said) & collections.Counter(gold)).values())
    assert f1(response, [answer]) == pytest.approx(shared and 2 / (len(said) / shared + len(gold) / shared))


@given(st.text(max_size=12).filter(str.strip))
def test_every_answer_holds_itself(answer):
    assert has_answer(answer, [answer])


def test_exact_match_allows_no_extra_words():
    assert exact_match("The oxen.", ["cattle", "oxen"])
    assert not exact_match("two oxen", ["oxen"])


def test_f1_takes_the_best_answer_and_counts_repeats_once():
    assert f1("blue blue rice", ["wheat", "blue rice"]) == pytest.approx(0.8)
    assert f1("北京市", ["北京"]) == pytest.approx(0.8)
    assert f1("", ["rice"]) == 0


@settings(max_examples=300)
@given(st.text("abA北", min_size=1, max_size=20), st.text("abA北", max_size=20))
def test_substring_overlap_equals_brute_force(a, b):
    longest = max(j - i for i in range(len(a) + 1) for j in range(i, len(a) + 1) if a[i:j] in b)
    assert substring_overlap(a, b) == substring_overlap(b, a) == longest / max(len(a), len(b))


def test_recalling_that_there_is_no_title_is_right():
    assert substring_overlap("", "") == 1


def test_substring_overlap_on_long_repetitive_strings():
    assert substring_overlap("a" * 1500, "a" * 750 + "b" + "a" * 749) == 0.5
