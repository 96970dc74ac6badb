import functools
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ring_jax.corpus.questions import alignment
from ring_jax.corpus.records import Question, Triple, Unit

UNITS = [
    Unit("Orrin", "The lake froze in 1911. Mira Vey crossed it.", "orrin"),
    Unit("Orrin", "It thawed in June.  The Warden\nleft in 1911.", "orrin"),
    Unit("Tarn", "The war ended in June. 桥在春天倒了。", "tarn"),
]
UNITS_OF = {"orrin": [0, 1], "tarn": [2]}.get


@pytest.mark.parametrize(
    ("answers", "document", "reference", "expected"),
    [
        (["1911"], "orrin", "froze in 1911", ("1911", "froze in 1911", 0)),
        (["1911"], None, "the warden left in 1911.", ("1911", "The Warden\nleft in 1911.", 1)),
        (["June"], "orrin", "Mira Vey crossed it. It thawed in June.", ("June", "It thawed in June.", 1)),
        (["June"], "orrin", "A paraphrase.", ("June", "It thawed in June.", 1)),
        (["June"], "tarn", None, ("June", "The war ended in June.", 2)),
        (["War"], None, None, ("War", "The war ended in June.", 2)),
        (["春天"], None, None, ("春天", "桥在春天倒了。", 2)),
        (["M. Vey", "Mira Vey"], None, None, ("Mira Vey", "Mira Vey crossed it.", 0)),
        (["1911"], "orrin", None, "ambiguous"),
        (["June"], None, None, "ambiguous"),
        (["lake", "Warden"], "orrin", None, "ambiguous"),
        (["Mira Vey"], "orrin", "in 1911", "ambiguous"),
        (["191"], "orrin", None, "not found"),
        (["Mira Vey"], "tarn", None, "not found"),
        (["June"], "fen", None, "unknown document"),
        ([], "orrin", "froze in 1911", "no answer"),
    ],
)
def test_alignment(answers, document, reference, expected):
    result = alignment.align([Question("Q?", tuple(answers), document, reference)], UNITS, UNITS_OF)
    assert result == (([], {expected: 1}) if isinstance(expected, str) else ([Triple("Q?", *expected, "user")], {}))


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_quotation_marks_and_accents_may_be_spelled_either_way(form):
    written, other = (
        functools.partial(unicodedata.normalize, one) for one in (form, {"NFC": "NFD", "NFD": "NFC"}[form])
    )
    units = [Unit("", written("Éa és. It is “Zoë’s café” now. 한국."))]
    asked = [Question("Q?", (other("Zoë's café"),), None, reference) for reference in (None, other('is "Zoë\'s café"'))]
    assert [(one.answer, one.reference) for one in alignment.align(asked, units, UNITS_OF)[0]] == [
        (written("Zoë’s café"), written(reference)) for reference in ("It is “Zoë’s café” now.", "is “Zoë’s café”")
    ]


def test_an_answer_that_spans_units_goes_to_the_one_where_it_starts():
    contents = {"a": ["Yes. Fill it in.", "Then wait."], "b": ["No. Yes. Fill it in.", "Then pay.", "Go."]}
    units = [Unit("", content, source) for source in contents for content in contents[source]]
    answers = ["Yes. Fill it in. Then pay. Go.", "Fill it in. Then", "Then wait. No."]
    asked = [*(Question("Q?", (answer,)) for answer in answers), Question("", ("Go",))]
    assert alignment.align(asked, units, UNITS_OF) == (
        [Triple("Q?", "Yes. Fill it in.", "Yes. Fill it in.", 2, "user")],
        {"ambiguous": 1, "not found": 1, "empty": 1},
    )


words = st.sampled_from(["a", "A", "ab", "b", "ß", "İ", "湖", ","])


@pytest.mark.parametrize("few_phrases", [0, 1000])
@given(
    st.lists(st.lists(words, min_size=1, max_size=8), max_size=5),
    st.lists(st.lists(words, min_size=1, max_size=4), max_size=20),
)
def test_both_searches_agree_with_brute_force(few_phrases, contents, answers):
    def holds(content, answer):
        content, answer = ([word.casefold() for word in each] for each in (content, answer))
        return any(content[start : start + len(answer)] == answer for start in range(len(content)))

    units = [Unit("", " ".join(content), str(index)) for index, content in enumerate(contents)]
    questions = [Question(str(index), (" ".join(answer),)) for index, answer in enumerate(answers)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(alignment, "_FEW_PHRASES", few_phrases)
        patch.setattr(alignment, "_OPENING_WORDS", 2)
        triples, dropped = alignment.align(questions, units, UNITS_OF)

    homes = [[unit for unit, content in enumerate(contents) if holds(content, answer)] for answer in answers]
    assert [(int(t.question), t.unit) for t in triples] == [(i, h[0]) for i, h in enumerate(homes) if len(h) == 1]
    assert dropped["ambiguous"] == sum(len(home) > 1 for home in homes)
    assert dropped["not found"] == homes.count([])
    for triple in triples:
        assert triple.reference in units[triple.unit].content
        assert triple.answer.casefold() in triple.reference.casefold()
