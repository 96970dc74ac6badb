import concurrent.futures
import pickle
import random
import shutil

import numpy as np
import pytest

from ring_jax.corpus.records import Question, Triple
from ring_jax.corpus.store import shards
from ring_jax.corpus.store.shards import Records, write_records
from ring_jax.errors import RingError


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "RECORDS_PER_SHARD", 7)
    monkeypatch.setattr(shards, "_READ_AHEAD", 3)


def questions(count):
    return [Question(f"湖\n{index}?", ("a", str(index))) for index in range(count)]


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("count", [0, 1, 7, 8, 30])
def test_records_behave_like_the_list(tmp_path, monkeypatch, count, remote):
    monkeypatch.setattr(shards, "is_remote", lambda path: remote)
    expected = questions(count)
    write_records(tmp_path, questions(40))
    assert write_records(tmp_path, iter(expected)) == count
    records = Records(tmp_path, Question)
    assert len(records) == count
    assert list(records) == expected == list(pickle.loads(pickle.dumps(records)))
    assert [records[index] for index in np.arange(-count, count)] == expected * 2
    assert records[2::3] == expected[2::3]
    with pytest.raises(IndexError):
        records[count]


def test_numpy_integers_can_be_stored(tmp_path):
    write_records(tmp_path, [Triple("q", "a", "r", np.int64(3), "teacher")])
    assert Records(tmp_path, Triple)[0].unit == 3


def test_threads_can_share_records(tmp_path):
    expected = questions(30)
    write_records(tmp_path, expected)
    indices = random.Random(0).choices(range(30), k=2000)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(Records(tmp_path, Question).__getitem__, indices)) == [expected[i] for i in indices]


def test_repr_follows_content_and_not_location(tmp_path):
    write_records(tmp_path / "a", questions(3))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    write_records(tmp_path / "c", questions(3)[::-1])
    a, b, c = (repr(Records(tmp_path / name, Question)) for name in "abc")
    assert a == b != c


def test_an_interrupted_store_does_not_open(tmp_path):
    def broken():
        yield from questions(10)
        raise KeyboardInterrupt

    write_records(tmp_path, questions(3))
    with pytest.raises(KeyboardInterrupt):
        write_records(tmp_path, broken())
    with pytest.raises(RingError, match="incomplete"):
        Records(tmp_path, Question)


def test_a_damaged_shard_is_named(tmp_path):
    write_records(tmp_path, questions(10))
    (tmp_path / "00001.array_record").write_bytes(b"damaged")
    with pytest.raises(RingError, match=r"00001\.array_record"):
        Records(tmp_path, Question)[8]
