import numpy as np
import pytest

from ring_jax.corpus.records import Location, Unit
from ring_jax.corpus.store.catalog import MEMBER, Catalog, fingerprint_array, question_fingerprint, unit_fingerprint
from ring_jax.errors import RingError

IDS = ["a", "湖", "Fen", "d", "e"]
UNITS = [Unit("Lake Orrin", f"Secret {index}.") for index in range(2000)]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    file = tmp_path_factory.mktemp("catalog") / "catalog.npz"
    Catalog.build(
        ids=IDS,
        titles=["Lake Orrin", "Fen", "", "Twins", "Twins"],
        coverages=np.array([2, 1, 0, 1, 2]),
        unit_fingerprints=fingerprint_array(map(unit_fingerprint, UNITS)),
        origins=[("a.md", None), (None, "https://lake.example"), *[(None, None)] * 3],
        members=np.array(sorted([*((n % 5, n, n + 1, n + 2, 0) for n in range(2000)), (1, 5, 0, 0, 7)]), MEMBER),
        question_fingerprints=fingerprint_array([question_fingerprint("When did it freeze?")]),
    ).save(file)
    return file


def test_only_an_exact_unit_has_a_source(file):
    catalog = Catalog.load(file)
    # NumPy drops trailing zero bytes from strings, which must not hide a unit.
    assert any(unit_fingerprint(unit).endswith(b"\0") for unit in UNITS)
    assert [catalog.source(unit) for unit in UNITS] == IDS * 400
    for near in (
        Unit("Lake Orrin", "Secret 1"),
        Unit("", "Secret 1."),
        Unit("Lake OrrinS", "ecret 1."),
        Unit("", "\ud800"),
    ):
        assert catalog.source(near) is None


def test_a_unit_stays_while_any_document_holds_it(file):
    whole = Catalog.load(file)
    assert whole.location(UNITS[5]) == Location("a.md", (6, 7)) and whole.location(UNITS[2]) is None
    assert set(whole.openers) == set(fingerprint_array(map(unit_fingerprint, UNITS[:5])))
    rest = whole.keeping(np.arange(5) > 0)
    assert [rest.source(unit) for unit in UNITS[:7]] == [None, *IDS[1:], "湖", "湖"]
    assert str(rest.location(UNITS[5])) == "page 7, https://lake.example"
    assert (rest.ids, rest.coverage("a"), rest.coverage("e")) == (IDS[1:], None, "questions")


def test_coverage_by_id_and_then_by_title(file):
    expected = {"a": "questions", "lake_orrin": "questions", "湖": "probes", "Fen": "neither", "fen": "probes"}
    expected |= dict.fromkeys(["Twins", "unknown", "", None])
    assert {name: Catalog.load(file).coverage(name) for name in expected} == expected


def test_trained_on_ignores_case_and_punctuation(file):
    assert Catalog.load(file).trained_on(" when did it  FREEZE")
    assert not Catalog.load(file).trained_on("When did it thaw?")


def test_the_file_holds_no_text(file):
    with np.load(file) as arrays:
        stored = b"".join(array.tobytes() for array in arrays.values()).lower()
    assert not any(word in stored for word in (b"secret", b"orrin", b"freeze"))


def test_a_damaged_file_is_reported(file, tmp_path):
    (tmp_path / "cut.npz").write_bytes(file.read_bytes()[:500])
    with pytest.raises(RingError, match="damaged"):
        Catalog.load(tmp_path / "cut.npz")
