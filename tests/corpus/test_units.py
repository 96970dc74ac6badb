import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ring_jax.corpus.records import Document, Unit
from ring_jax.corpus.text.units import sentence_around, sentence_spans, split_documents
from ring_jax.errors import RingError

PIECES = [
    "It rained",
    " hard",
    ". ",
    "! ",
    ", ",
    "下雨了",
    "。",
    "\n\n",
    "\r\n",
    '"',
    "\\",
    "<answer>",
    "x" * 70,
    "🙂",
    "Dr. ",
]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=60).map("".join)


def utf8_lengths(batch):
    return [len(text.encode()) for text in batch]


def contents(text, title="", max_length=1000):
    [units] = split_documents([Document("d", title, text)], sentences_per_unit=3, max_length=max_length)
    return [unit.content for unit, _ in units]


def test_three_sentences_a_unit():
    assert contents("Dr. Vey came. She sat.\n\nIt cost 3.5 marks. She left! Why?") == [
        "Dr. Vey came. She sat.\n\nIt cost 3.5 marks.",
        "She left! Why?",
    ]
    assert contents("下雨了。天晴了！你去吗？我不去。") == ["下雨了。天晴了！你去吗？", "我不去。"]


@given(st.lists(st.tuples(texts, texts), max_size=3), st.integers(60, 200), st.integers(1, 4))
def test_units_fit_and_are_verbatim_slices_that_lose_only_white_space(pairs, limit, size):
    documents = [Document(str(index), title, text) for index, (title, text) in enumerate(pairs)]
    split = split_documents(documents, sentences_per_unit=size, max_length=limit, measure=utf8_lengths)
    for document, units in zip(documents, split, strict=True):
        rest = document.text
        for unit, length in units:
            assert length == len(unit.text.encode()) <= limit
            assert json.loads(unit.text) == {"title": unit.title, "content": unit.content}
            assert unit.source == document.id and document.title.startswith(unit.title)
            assert unit.content and rest.lstrip().startswith(unit.content)
            rest = rest.lstrip()[len(unit.content) :]
        assert not rest.strip()


def test_a_long_unit_splits_between_sentences_then_at_pauses_then_between_words():
    limit = len(Unit("", "").text) + 24
    assert contents("It rained all day long. We left.", max_length=limit) == ["It rained all day long.", "We left."]
    assert contents("It rained all day, so we left.", max_length=limit) == ["It rained all day,", "so we left."]
    assert contents("It rained throughout the night.", max_length=limit) == ["It rained", "throughout the night."]


def test_a_long_title_is_shortened_alike_in_every_unit():
    document = Document("d", "Very " * 100, "It rained. We left. It cleared. We came back.")
    [units] = split_documents([document], sentences_per_unit=3, max_length=100)
    assert [unit.content for unit, _ in units] == ["It rained. We left. It cleared.", "We came back."]
    [title] = {unit.title for unit, _ in units}
    assert title.startswith("Very Very")


def test_a_limit_with_no_room_is_refused():
    with pytest.raises(RingError, match="max_unit_length=10 leaves no room"):
        contents("It rained.", max_length=10)


@pytest.mark.parametrize("template", ["Café number {} has opened. ", "第{}家店“开张”了。"])
def test_sentences_are_whole_across_windows(template):
    sentences = [template.format(index) for index in range(2000)]
    text = "".join(sentences)
    assert [text[start:end] for start, end in sentence_spans(text)] == [sentence.strip() for sentence in sentences]


def test_sentence_around():
    text = "It rained. We left. It cleared."
    assert sentence_around(text, 11, 13) == "We left."
    assert sentence_around(text, 3, 13) == "It rained. We left."
