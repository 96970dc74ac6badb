from ring_jax.answering.paper.choice import decided, merits_by_words, ranked, relevance
from ring_jax.answering.records import Answer, Evidence, Recollection, Verdict
from ring_jax.corpus.records import Unit
from ring_jax.settings.answering import Search

SALT = Recollection(Unit("Orvale", "Orvale mines blue salt."), "orvale", -3.0, True)
FERRY = Recollection(Unit("Orvale", "The ferry leaves at dawn."), "orvale", -0.1, True)


def choose(question, recollections, later_wins=1.0):
    merits = dict(zip(recollections, merits_by_words(question, recollections), strict=True))
    return ranked(question, merits, later_wins)[0]


def test_shared_words_outweigh_the_models_preference_which_breaks_ties():
    assert choose("Which salt is mined in Orvale?", [FERRY, SALT]) is SALT
    assert choose("Tell me about Orvale", [SALT, FERRY]) is FERRY


def test_a_verified_recollection_beats_a_closer_invented_one():
    invented = Recollection(Unit("Orvale", "Orvale mines red gold."), None, 0.0, True)
    assert choose("What gold does Orvale mine?", [invented, SALT]) is SALT
    assert choose("Who mines red gold?", [invented]) is invented


def test_a_verified_recollection_that_is_unrelated_does_not():
    garbled = Recollection(Unit("Orvale", "Orvale mines red goldd and gold."), None, -1.0, True)
    assert choose("Who mines red gold?", [garbled, FERRY]) is garbled


def test_relevance_counts_content_words_in_chinese_too():
    assert relevance("When does the ferry leave for Tarn?", FERRY.unit) == 2 / 3
    unit = Unit("蓝盐镇", "渡船每天黎明出发。")
    assert relevance("渡船什么时候出发？", unit) > 0.4 > relevance("海象喝什么？", unit)


def test_words_that_stand_together_beat_the_same_words_apart():
    apart = Recollection(Unit("", "Blue boats sail. Salt is mined."), "a", 0.0, True)
    together = Recollection(Unit("", "Boats sail. Blue salt is mined."), "b", -1.0, True)
    assert choose("Where is blue salt?", [apart, together]) is together


def test_a_later_corpus_wins_only_where_it_speaks_of_the_same_thing():
    noon = Recollection(
        Unit("Timetable", "Since May, the Orvale ferry leaves at noon."), "new:a", -9.0, True, edition=1
    )
    assert choose("When does the Orvale ferry leave?", [FERRY, SALT, noon], later_wins=0.8) is noon
    assert choose("Which salt does Orvale mine?", [FERRY, SALT, noon], later_wins=0.8) is SALT


def test_a_later_passage_that_the_search_found_hopeless_does_not_win():
    stray = Recollection(Unit("Orvale", "No ferry leaves this page of the index."), "new:b", -30.0, True, edition=1)
    assert choose("When does the Orvale ferry leave?", [FERRY, stray], later_wins=0.8) is FERRY


def test_a_doubted_passage_is_declined_unless_the_request_needs_no_documents():
    def answer(confidence, needless, **search):
        return decided("Which salt?", {SALT: Verdict(1.0, (13, 22), confidence, needless)}, Search(**search))

    assert answer(0.9, True).answer == answer(0.1, True, threshold=0).answer == "blue salt"
    assert (answer(0.1, False).declined, answer(0.1, False).nearest.source) == (True, "orvale")
    assert answer(0.1, True) == Answer("Which salt?") and answer(0.1, True, decline=True).declined


def test_a_part_of_a_word_is_no_quotation():
    evidence = Evidence("", "North Gate, 1942. No 19.")
    assert [Answer("?", text, evidence).span for text in ("No", "19", "Nor", "")] == [(18, 20), (21, 23), None, None]
