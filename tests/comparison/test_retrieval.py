import sys

import numpy as np
import pytest

from ring_jax.comparison.parts.indexes import Index, passage_text
from ring_jax.comparison.parts.retrieval import Retriever, gold_units
from ring_jax.comparison.settings import Retrieval
from ring_jax.corpus.records import Question, Unit
from ring_jax.corpus.text.words import terms
from ring_jax.data.word_table import WordTable, unit_words
from ring_jax.errors import RingError
from ring_jax.training.embedder import Encoder
from tests import tiny

UNITS = [Unit(title, text, title.lower()) for title, text in tiny.DOCUMENTS.items()]
TEXTS = [*map(passage_text, UNITS), "moths", "blue salt " * 400]
PAIRS = [("moths eat copper", text) for text in TEXTS]


def in_transformers(name, kind, texts, most=512):
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name, pad_token="[PAD]")
    inputs = tokenizer(
        texts, padding=True, truncation=True, max_length=most, return_token_type_ids=True, return_tensors="pt"
    )
    return getattr(transformers, kind).from_pretrained(name).requires_grad_(False)(**inputs), inputs


def assert_embeds_as_transformers(encoder, most=512):
    output, inputs = in_transformers(encoder.name, "AutoModel", TEXTS, most)
    pooled = (output.last_hidden_state * inputs["attention_mask"][..., None]).sum(1).numpy()
    np.testing.assert_allclose(encoder.embed(TEXTS), pooled / np.linalg.norm(pooled, axis=1, keepdims=True), atol=1e-4)


def assert_scores_as_transformers(encoder):
    output, _ = in_transformers(encoder.name, "AutoModelForSequenceClassification", PAIRS)
    np.testing.assert_allclose(encoder.relevance(PAIRS), output.logits[:, 0], atol=1e-4)


def test_bert_matches_transformers(encoder):
    assert_embeds_as_transformers(encoder)
    assert_scores_as_transformers(encoder)


@pytest.mark.slow
def test_the_default_models_match_transformers():
    assert_embeds_as_transformers(Encoder.load(Retrieval.encoder, tiny.on().mesh), most=256)
    assert_scores_as_transformers(Encoder.load(Retrieval.reranker, tiny.on().mesh))


def sources(hits):
    return [hit.unit.source for hit in hits]


def test_a_saved_dense_index_ranks_as_brute_force_does(encoder, tmp_path):
    Index.build(tmp_path, UNITS, encoder)
    cosines = encoder.embed(TEXTS[:4]) @ encoder.embed(["moths eat"])[0]
    ranked = [UNITS[i].source for i in np.argsort(-cosines)]

    def found(k, **settings):
        return sources(Retriever(Index(tmp_path), k, Retrieval(**settings), encoder)(["moths eat"])[0])

    assert found(9) == ranked
    assert found(2, order="best_last") == ranked[:2][::-1]
    assert found(4, floor=float(np.median(cosines))) == ranked[:2]
    assert found(4, floor=2) == []
    with pytest.raises(RingError, match="is searched with BM25"):
        Retriever(Index(tmp_path), 1, Retrieval())


def test_the_reranker_sees_the_question_and_the_index_what_was_written(encoder, tmp_path):
    index, asked = Index.build(tmp_path, UNITS, encoder), PAIRS[0][0]
    assert sources(Retriever(index, 1, Retrieval(), encoder, write=lambda _: [TEXTS[2]])([asked])[0]) == ["quill"]
    reranked = Retriever(index, 3, Retrieval(), encoder, encoder, lambda _: [TEXTS[2]])([asked])[0]
    assert sources(reranked) == [UNITS[i].source for i in np.argsort(-encoder.relevance(PAIRS[:4]))[:3]]


def test_bm25_finds_english_and_chinese_and_survives_a_query_with_no_known_word(tmp_path):
    index = Index.build(tmp_path, [*UNITS, Unit("澜溪湖", "湖水来自冰川。", "lake")])
    found = index.by_words(["What do MOTHS eat?", "澜溪湖的水来自哪里？", "the ?"], 1)
    assert [*map(sources, found[:2])] == [["brindle"], ["lake"]]
    assert found[2][0].score == 0
    assert gold_units(index, [Question("What do moths eat?", ("moss",))]) == [UNITS[2]]
    assert gold_units(index, [Question("Is it salt?", ("moss",), "orvale")]) == [UNITS[0]]


def drawn_units(rng, count):
    words = [word for word in dict.fromkeys(" ".join(TEXTS).split()) if terms(word) == [word]]
    texts = (" ".join(rng.choice(words, rng.integers(5, 20))) for _ in range(count))
    return [Unit(str(rng.choice(words)), text, f"d{number // 3}") for number, text in enumerate(texts)], words


def test_hybrid_retrieval_fuses_ranks_as_brute_force_does(encoder, tmp_path):
    rng = np.random.default_rng(0)
    units, words = drawn_units(rng, 8)
    dense, bm25 = Index.build(tmp_path / "dense", units, encoder), Index.build(tmp_path / "bm25", units)
    queries = ["the ?", *(" ".join(rng.choice(words, 3)) for _ in range(7))]
    cosines = encoder.embed(queries) @ encoder.embed([*map(passage_text, units)]).T
    found = Retriever(dense, 5, Retrieval(), encoder, bm25=bm25)(queries)
    for hits, own, by_words in zip(found, cosines, bm25.by_words(queries, 8), strict=True):
        rankings = [units[i] for i in np.argsort(-own)], [hit.unit for hit in by_words if hit.score]
        fused = {unit: sum(1 / (61 + one.index(unit)) for one in rankings if unit in one) for unit in units}
        best = sorted(units, key=lambda unit: (-fused[unit], rankings[0].index(unit)))[:5]
        assert [(hit.unit, hit.score) for hit in hits] == [(unit, fused[unit]) for unit in best]
    with pytest.raises(RingError, match="the same passages"):
        Retriever(dense, 1, Retrieval(), encoder, bm25=Index.build(tmp_path / "other", UNITS))


def test_bm25_for_the_pick_weighs_words_as_a_runs_own_table_does(tmp_path):
    units, words = drawn_units(np.random.default_rng(0), 30)
    index, table = Index.build(tmp_path, units, as_finder=True), WordTable.of(units)
    for word in [*words, "unheard"]:
        (holders, amounts), (expected_holders, expected) = index.postings(word), table.postings(word)
        assert (
            holders.tolist() == expected_holders.tolist() == [i for i, x in enumerate(units) if word in unit_words(x)]
        )
        np.testing.assert_allclose(amounts, expected, atol=0.005)


def test_a_missing_library_gives_the_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "bm25s", None)
    with pytest.raises(RingError, match=r"pip install '.\[compare\]'"):
        Index.build(tmp_path, UNITS)
