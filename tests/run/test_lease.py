"""The lease that guards a run in a bucket. It uses only what epath offers, so a local folder can stand in."""

import json
import threading
import time

import pytest
from etils import epath

from ring_jax import RingError
from ring_jax.run.lease import leased


@pytest.fixture
def folder(tmp_path):
    return epath.Path(tmp_path)


def test_a_lease_that_is_renewed_keeps_another_writer_out_and_is_given_back(folder):
    with leased(folder, 3), pytest.raises(RingError, match="Another process"), leased(folder, 3):
        pass
    assert [file.name for file in folder.iterdir()] == ["used"]


@pytest.mark.parametrize("expires", [-100, 0.2, 1e6], ids=["expired", "about to expire", "from a wrong clock"])
def test_a_dead_writers_lease_is_taken_over(folder, expires):
    (folder / "dead.json").write_text(json.dumps({"host": "gone", "expires": time.time() + expires}))
    with leased(folder, 0.3):
        assert [claim.name == "dead.json" for claim in folder.glob("*.json")] == [False]


def test_of_writers_that_start_together_at_most_one_gets_in(folder):
    ready, done, inside = threading.Barrier(6), threading.Barrier(6), []

    def write():
        ready.wait()
        try:
            with leased(folder, 3):
                inside.append(True)
                done.wait()
        except RingError:
            done.wait()

    threads = [threading.Thread(target=write) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(inside) <= 1


def test_a_writer_whose_lease_was_taken_over_stops(folder, monkeypatch, capsys):
    statuses = []
    monkeypatch.setattr("os._exit", statuses.append)
    with leased(folder, 0.3):
        for _ in range(3000):
            if statuses:
                break
            for claim in folder.glob("*.json"):
                claim.unlink(missing_ok=True)
            time.sleep(0.01)
    assert (statuses, "taken the run over" in capsys.readouterr().err) == ([2], True)
