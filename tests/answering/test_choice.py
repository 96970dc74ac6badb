import itertools

from ring_jax.answering.paper.choice import ranked, relevance
from ring_jax.answering.records import Answer, Candidate, Evidence
from ring_jax.corpus.records import Unit
from ring_jax.settings.answering import Search

NUMBERS = itertools.count()


def recital(unit, source, score, edition=0):
    return Candidate(1, next(NUMBERS), score, unit, source=source, edition=edition)


SALT = recital(Unit("Orvale", "Orvale mines blue salt."), "orvale", -3.0)
FERRY = recital(Unit("Orvale", "The ferry leaves at dawn."), "orvale", -0.1)


def choose(question, candidates, later_wins=1.0):
    return ranked(question, candidates, Search(later_wins=later_wins))[0]


def test_shared_words_outweigh_the_models_preference_which_breaks_ties():
    assert choose("Which salt is mined in Orvale?", [FERRY, SALT]) == SALT
    assert choose("Tell me about Orvale", [SALT, FERRY]) == FERRY


def test_a_verified_recital_beats_a_closer_invented_one():
    invented = recital(Unit("Orvale", "Orvale mines red gold."), None, 0.0)
    assert choose("What gold does Orvale mine?", [invented, SALT]) == SALT
    assert choose("Who mines red gold?", [invented]) == invented


def test_a_verified_recital_that_is_unrelated_does_not():
    garbled = recital(Unit("Orvale", "Orvale mines red goldd and gold."), None, -1.0)
    assert choose("Who mines red gold?", [garbled, FERRY]) == garbled


def test_relevance_counts_content_words_in_chinese_too():
    assert relevance("When does the ferry leave for Tarn?", FERRY.unit) == 2 / 3
    unit = Unit("蓝盐镇", "渡船每天黎明出发。")
    assert relevance("渡船什么时候出发？", unit) > 0.4 > relevance("海象喝什么？", unit)


def test_words_that_stand_together_beat_the_same_words_apart():
    apart = recital(Unit("", "Blue boats sail. Salt is mined."), "a", 0.0)
    together = recital(Unit("", "Boats sail. Blue salt is mined."), "b", -1.0)
    assert choose("Where is blue salt?", [apart, together]) == together


def test_a_later_corpus_wins_only_where_it_speaks_of_the_same_thing():
    noon = recital(Unit("Timetable", "Since May, the Orvale ferry leaves at noon."), "new:a", -9.0, edition=1)
    assert choose("When does the Orvale ferry leave?", [FERRY, SALT, noon], later_wins=0.8) == noon
    assert choose("Which salt does Orvale mine?", [FERRY, SALT, noon], later_wins=0.8) == SALT


def test_a_later_passage_that_the_search_found_hopeless_does_not_win():
    stray = recital(Unit("Orvale", "No ferry leaves this page of the index."), "new:b", -30.0, edition=1)
    assert choose("When does the Orvale ferry leave?", [FERRY, stray], later_wins=0.8) == FERRY


def test_a_part_of_a_word_is_no_quotation():
    evidence = Evidence("", "North Gate, 1942. No 19.")
    assert [Answer("?", text, evidence).span for text in ("No", "19", "Nor", "")] == [(18, 20), (21, 23), None, None]
