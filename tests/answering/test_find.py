"""Brute force is the oracle."""

import collections

import numpy as np
import pytest

from ring_jax.answering.find import KEY_WEIGHT, WORD_WEIGHT, best_units
from ring_jax.corpus.records import Unit
from ring_jax.data.key_table import KeyTable, cells_of
from ring_jax.data.word_table import WordTable, unit_words
from ring_jax.model.query_encoder import KEY_SCALE, quantised
from ring_jax.settings.answering import Search

WIDE = Search().for_passages(5)


def corpus(count, seed=0):
    rng = np.random.default_rng(seed)
    units = [Unit("", " ".join(f"w{n}" for n in rng.zipf(1.3, rng.integers(3, 30)))) for _ in range(count)]
    vectors = rng.normal(size=(20, 64))[rng.integers(20, size=count)] + 0.5 * rng.normal(size=(count, 64))
    return units, quantised(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def test_scores_are_cosines_and_shares_of_bm25_and_do_not_depend_on_how_the_units_are_divided():
    (units, keys), weights = corpus(200), {"w2": 1.0, "w7": 0.5, "w31": 1.0, "unheard": 1.0}
    counts, vector = [collections.Counter(unit_words(unit)) for unit in units], keys[3] / KEY_SCALE
    worth = {term: x * np.log(201 / (sum(term in own for own in counts) + 0.5)) for term, x in weights.items()}
    halves = [0.7 * (0.9 + 0.1 * own.total() / 50) for own in counts]
    shares = [
        sum(x * own[term] / (own[term] + k) for term, x in worth.items()) for own, k in zip(counts, halves, strict=True)
    ]
    expected = KEY_WEIGHT * keys @ vector / KEY_SCALE + WORD_WEIGHT * np.array(shares) / sum(worth.values())
    tables = [KeyTable.of(WordTable.of(units[part]), keys[part]) for part in (slice(120), slice(120, None))]
    found = best_units(tables, [vector, vector], weights, WIDE)
    assert [120 * table + row for _, table, row in found] == np.argsort(-expected)[:5].tolist()
    assert [score for score, *_ in found] == pytest.approx(np.sort(expected)[::-1][:5], abs=0.03)


def test_the_nearest_cells_and_the_rarest_words_give_what_a_full_scan_does():
    units, keys = corpus(2000)
    table = KeyTable(WordTable.of(units), keys, cells_of(keys, 40))
    for row in range(0, 2000, 100):
        asked = [table], [keys[row] / KEY_SCALE], dict.fromkeys(unit_words(units[row])[:3], 1.0), WIDE
        assert best_units(*asked, most=200)[0] == best_units(*asked)[0]
    assert len(table.near(keys[0] / KEY_SCALE, 200)) < 500


def test_a_revised_table_is_the_table_of_the_units_that_are_left():
    (units, keys), rows = corpus(30), np.array([0, 25, 2, 29, 7])
    first, more, whole = (
        KeyTable.of(WordTable.of([units[i] for i in own]), keys[own]) for own in (range(20), range(20, 30), rows)
    )
    revised = first.revised(more, rows)
    assert (revised.keys == whole.keys).all()
    assert all((vars(revised.words)[name] == x).all() for name, x in vars(whole.words).items())


def test_nothing_is_recited_for_a_request_that_is_like_no_unit():
    units, keys = corpus(50)
    assert best_units([KeyTable.of(WordTable.of(units), keys)], [np.zeros(64)], {"poem": 1.0}, Search()) == []
