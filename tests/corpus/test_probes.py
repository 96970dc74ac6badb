import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ring_jax.corpus.questions.probes import make_probe
from ring_jax.corpus.records import Unit
from ring_jax.corpus.text.words import terms

ENGLISH = Unit("Orvale", "Orvale mines blue salt under Mount Pell. Its ferry has carried 40 pilgrims a day since 1911.")
CHINESE = Unit("蓝盐镇", "蓝盐镇在山下开采蓝色的盐。渡船每天运送40名旅客过河。")


@given(st.text(min_size=1, max_size=60).map(str.strip).filter(bool), st.text(max_size=8), st.integers(0, 99))
def test_any_unit_gets_a_probe_whose_answer_is_in_it(content, title, seed):
    probe = make_probe(Unit(title, content), 3, np.random.default_rng(seed))
    assert probe.question.strip()
    assert probe.answer in probe.reference
    assert probe.reference in content


@pytest.mark.parametrize("unit", [ENGLISH, CHINESE])
def test_probes_vary_and_share_words_with_their_unit(unit):
    rng = np.random.default_rng(0)
    probes = [make_probe(unit, 0, rng) for _ in range(100)]
    assert len({probe.question for probe in probes}) > 90
    assert len({probe.reference for probe in probes}) == 2
    assert sum(bool(set(terms(probe.question)) & set(terms(unit.content))) for probe in probes) > 90
    assert all(probe.question.endswith("？") == (unit is CHINESE) for probe in probes)


def test_no_probe_is_both_trained_on_and_held_out():
    rng, unit = np.random.default_rng(0), Unit("", "盐田")
    uses = [{make_probe(unit, 0, rng, use).question for _ in range(20)} for use in ("training", "validation", "test")]
    assert len(set.union(*uses)) == sum(map(len, uses))


def test_a_seed_gives_the_probes_that_it_gave_in_the_first_release():
    """A stored run that is resumed must go on with the same examples."""
    rng = np.random.default_rng(0)
    questions = "".join(make_probe(unit, 0, rng).question for unit in [ENGLISH, CHINESE] * 100)
    assert zlib.crc32(questions.encode()) == 133849260
