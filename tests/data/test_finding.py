"""The finder's closed-form start, against exact counts of words; and the directory."""

import collections

import numpy as np
import pytest

from ring_jax.corpus.records import Unit
from ring_jax.data.directory import Directory, unit_from, unit_tokens
from ring_jax.data.finding import question_codes, starting_rows, word_codes
from ring_jax.data.pieces import Pieces
from ring_jax.jobs.preparing import prepare
from ring_jax.model.index import features, unit_scores
from tests import tiny


def test_the_finder_scores_as_an_exact_count_of_words_would():
    rng = np.random.default_rng(0)
    words = np.array([f"w{number}" for number in range(3000)])
    holds = np.array([rng.permutation(len(words)) < 50 for _ in range(300)])
    asked = [rng.choice(np.flatnonzero(row), 4, replace=False) for row in holds[:40]]
    rows = starting_rows([Unit("", " ".join(words[row])) for row in holds])
    codes = question_codes([" ".join(words[some]) for some in asked], 40, 16)
    rarity = np.log(301 / (holds.sum(0) + 0.5))
    expected = np.stack([holds[:, some] @ rarity[some] for some in asked]) / 1.7
    scores, whole = unit_scores([rows[:100], rows[100:]], codes)
    assert np.quantile(np.abs(scores - expected), 0.999) < 0.1
    assert np.asarray(scores).argmax(1).tolist() == [*range(40)]
    np.testing.assert_allclose(whole, [rarity[some].sum() for some in asked], rtol=0.05)


@pytest.mark.parametrize(
    "unit", [Unit("", "No title."), Unit('A "b"\nc\\n', " Two\nlines <|im_end|> "), Unit("蓝盐", "渡船。")], ids=repr
)
def test_a_unit_comes_back_from_its_tokens(chat, unit):
    assert unit_from(chat, unit_tokens(chat, unit)) == unit


def test_like_documents_share_an_expert_and_pieces_cover_every_token(chat, base, tmp_path):
    subjects = ["ferry harbour tide anchor", "moth copper chimney wing", "violin chord rhythm choir"]
    rows = [{"id": str(n), "text": f"{subjects[n // 2 % 3]} number{n}."} for n in range(10, 34)]
    data = prepare(tiny.write_jsonl(tmp_path / "corpus.jsonl", rows), tmp_path / "data", base=base)
    directory = Directory.plan(data, chat, experts=3, piece_tokens=5, single_pass=False)
    by_subject = [
        [e for e, unit in zip(directory.experts, data.units, strict=True) if one in unit.content] for one in subjects
    ]
    commonest = [np.bincount(experts).argmax() for experts in by_subject]
    assert sorted(commonest) == [1, 2, 3]
    assert all(experts.count(own) >= 6 for experts, own in zip(by_subject, commonest, strict=True))
    pieces = Pieces(data.units, chat, directory)
    for number, unit in enumerate(data.units):
        assert unit_from(chat, np.concatenate([pieces[i]["targets"] for i in directory.pieces_of(number)])) == Unit(
            "", unit.content
        )


def test_rows_that_are_fitted_together_are_each_units_least_squares_row():
    sizes = [0, 1, 40, 300, *[7] * 20]
    units = [Unit("", " ".join(f"w{n}x{i % 250}" for i in range(size))) for n, size in enumerate(sizes)]
    for unit, row in zip(units, starting_rows(units), strict=True):
        counted = collections.Counter(unit.content.split())
        counts, words = np.array([*counted.values()]), features(word_codes([*counted])).astype(np.float64)
        wanted = counts / (counts + 0.7 * (0.9 + 0.1 * min(counts.sum() / 50, 4)))
        np.testing.assert_allclose(row, np.linalg.pinv(words) @ wanted, atol=3e-3)
