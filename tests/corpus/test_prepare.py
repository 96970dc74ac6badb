import json
import subprocess
import sys

import hypothesis
import pytest
from hypothesis import strategies as st

from ring_jax.corpus.prepare import Prepared, prepare
from ring_jax.corpus.records import Document, Question, Triple
from ring_jax.corpus.store import prepared as prepared_module
from ring_jax.errors import RingError
from ring_jax.settings.data import DataSettings

# Six documents of two units. Fact f is in unit f // 3 of document f // 6.
DOCUMENTS = [
    Document(f"d{d}", f"Town {d}", " ".join(f"The code is k{fact}." for fact in range(6 * d, 6 * d + 6)))
    for d in range(6)
]
QUESTIONS = [Question(f"Code {fact}?", (f"k{fact}",), f"Town {fact // 6}") for fact in range(20)]


def teacher_of(wordings):
    def teacher(units, indices):
        for index in indices:
            for wording in wordings:
                yield Triple(wording.format(index), "code", units[index].content[:11], index, "teacher")

    return teacher


def snapshot(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_the_folder_holds_what_the_report_says(tmp_path):
    documents = [*DOCUMENTS, Document("copy", "Town 0", DOCUMENTS[0].text), Document("blank", "", " ")]
    questions = [*QUESTIONS[1:], Question("Code 0?", ("k0",), "copy"), Question("Which?", ("code",))]
    prepare(documents, tmp_path, questions=questions, provenance={"base": "tiny"})
    data = Prepared(tmp_path)

    listed = [json.loads(line) for line in (tmp_path / "units.jsonl").read_text().splitlines()]
    assert listed == [vars(unit) for unit in data.units] and len(listed) == 12
    assert listed[1] == {
        "title": "Town 0",
        "content": "The code is k3. The code is k4. The code is k5.",
        "source": "d0",
    }
    assert list(data.documents) == documents[:-1]
    assert [data.documents[index].id for index in data.document_of] == [unit.source for unit in data.units]
    assert (len(data.train), len(data.validation)) == (18, 2)
    assert {t.answer: t.unit for t in [*data.train, *data.validation]} == {f"k{f}": f // 3 for f in range(20)}
    assert data.catalog.coverage("copy") == "questions"
    assert data.report["provenance"] == {"base": "tiny"}
    assert data.report["lengths"] == {
        "unit": "characters",
        "limit": 1024,
        "longest_unit": max(len(unit.text) for unit in data.units),
        "total_unit": sum(len(unit.text) for unit in data.units),
        "total_document": sum(len(document.text) for document in data.documents),
    }
    for line in ("Memory units: 12", "skipped: 1", "stored once: 2", "dropped: 1 ambiguous"):
        assert line in data.summary()


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    st.lists(st.tuples(st.integers(0, 35), st.integers(0, 12)), max_size=30),
    st.lists(st.sampled_from(["First {}?", "Second {}?", "Third {}?", "Shared?", "Code {}?"]), unique=True),
    st.builds(
        DataSettings,
        validation_fraction=st.sampled_from([0.3, 0.9, 0]),
        max_validation=st.sampled_from([512, 2, 0]),
        split=st.sampled_from(["question", "document"]),
        held_out_documents=st.sampled_from([0, 0.3]),
        seed=st.integers(0, 5),
    ),
)
def test_splits_never_leak(tmp_path_factory, asked, wordings, settings):
    questions = [Question(f"{'CODE' if fact % 2 else 'Code'} {wording}?", (f"k{fact}",)) for fact, wording in asked]
    out = tmp_path_factory.mktemp("data")
    data = prepare(DOCUMENTS, out, questions=questions, settings=settings, teacher=teacher_of(wordings))
    train, validation = list(data.train), list(data.validation)
    searchable, held_out = set(data.searchable), set(data.held_out)
    trained = {t.unit for t in train}
    by_user = {t.unit for t in train if t.origin == "user"}

    assert not {t.question.lower() for t in train} & {t.question.lower() for t in validation}
    assert len(validation) <= (settings.max_validation if settings.validation_fraction else 0)
    assert sum(t.origin == "user" for t in train + validation) + sum(data.report["dropped_questions"].values()) == len(
        asked
    )
    assert len(held_out) == (4 if settings.held_out_documents else 0)
    assert not held_out & (searchable | {t.unit for t in validation})
    assert trained <= searchable and set(data.uncovered) == searchable - trained
    assert not by_user & {t.unit for t in train + validation if t.origin == "teacher"}
    assert {t.unit for t in validation if t.origin == "teacher"} <= trained
    if settings.split == "document":
        assert not {t.unit // 2 for t in validation if t.origin == "user"} & {unit // 2 for unit in searchable}
    else:
        assert len(searchable | held_out) == 12
    assert all(data.catalog.trained_on(t.question) for t in train + validation)
    for index, document in enumerate(DOCUMENTS):
        own = {2 * index, 2 * index + 1}
        expected = "questions" if own & by_user else "probes" if own & searchable else "neither"
        assert data.catalog.coverage(document.id) == expected


def test_a_share_of_the_teachers_triples_validates_and_false_ones_are_dropped(tmp_path):
    def teacher(units, indices):
        yield from teacher_of(["First {}?", "Second {}?"])(units, indices)
        yield Triple("Invented?", "x", "Not in the unit.", 0, "teacher")
        yield Triple("Where?", "x", "The", 99, "teacher")

    data = prepare(DOCUMENTS, tmp_path, teacher=teacher, settings=DataSettings(validation_fraction=0.25))
    assert (len(data.train), len(data.validation), len(data.uncovered)) == (18, 6, 0)
    assert data.report["dropped_teacher_questions"] == {"not found": 1, "not asked for": 1}


def test_lengths_are_in_tokens_with_a_measure(tmp_path):
    document = Document("d", "", "word " * 600)
    data = prepare([document], tmp_path, measure=lambda texts: [len(text.split()) for text in texts])
    assert data.report["lengths"]["unit"] == "tokens" and data.report["lengths"]["total_document"] == 600
    assert 128 < max(len(unit.text.split()) for unit in data.units) <= 256


def test_the_checksum_follows_the_content(tmp_path):
    first, again, other = (
        prepare(DOCUMENTS, tmp_path / name, questions=QUESTIONS, settings=DataSettings(seed=seed)).report["checksum"]
        for name, seed in (("a", 0), ("b", 0), ("a", 1))
    )
    assert first == again != other


def test_publishing_by_copy_gives_the_same_folder(tmp_path, monkeypatch):
    prepare(DOCUMENTS, tmp_path / "local", questions=QUESTIONS)
    monkeypatch.setattr(prepared_module, "is_remote", lambda path: True)
    prepare(DOCUMENTS, tmp_path / "remote", questions=QUESTIONS)
    assert snapshot(tmp_path / "remote") == snapshot(tmp_path / "local")


@pytest.mark.parametrize(
    ("documents", "message"),
    [([], "corpus is empty"), ([*DOCUMENTS, Document("d0", "", "Other.")], "have the id 'd0'")],
)
def test_bad_input_changes_nothing(tmp_path, documents, message):
    prepare(DOCUMENTS, tmp_path / "old")
    before = snapshot(tmp_path)
    for name in ("old", "new"):
        with pytest.raises(RingError, match=message):
            prepare(documents, tmp_path / name)
    assert snapshot(tmp_path) == before and not (tmp_path / "new").exists()


def test_a_second_prepare_is_refused_while_the_first_runs(tmp_path):
    def documents():
        yield from DOCUMENTS
        with pytest.raises(RingError, match="Another process is preparing"):
            prepare(DOCUMENTS[:1], tmp_path / "data")

    assert len(prepare(documents(), tmp_path / "data").units) == 12


@pytest.mark.parametrize(
    "name", ["indices.npz", "units/index.json", "units/00000.array_record", "train/00000.array_record"]
)
def test_a_file_that_was_cut_short_is_named_at_once(tmp_path, name):
    prepare(DOCUMENTS, tmp_path, questions=QUESTIONS)
    whole = (file := tmp_path / "shards" / name).read_bytes()
    for kept in (0, 30, len(whole) // 2, len(whole) - 9):
        file.write_bytes(whole[:kept])
        with pytest.raises(RingError, match=f"{name} is missing, incomplete or damaged.*report.json"):
            Prepared(tmp_path)


def test_other_files_are_not_overwritten_or_taken_for_prepared_data(tmp_path):
    (tmp_path / "report.json").write_text("{}")
    with pytest.raises(RingError, match="would be overwritten"):
        prepare(DOCUMENTS, tmp_path)
    with pytest.raises(RingError, match="json is missing"):
        Prepared(tmp_path)
    (tmp_path / "report.json").write_text('{"format_version": 99}')
    with pytest.raises(RingError, match="format 99"):
        Prepared(tmp_path)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sentences_per_unit", 0),
        ("max_unit_length", 0),
        ("validation_fraction", 1.0),
        ("max_validation", 1.5),
        ("split", "unit"),
        ("held_out_documents", "0.1"),
        ("seed", -1),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(RingError, match=name):
        DataSettings(**{name: value})


def test_preparing_needs_no_jax():
    code = "import sys, ring_jax.corpus.prepare, ring_jax.corpus.readers; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_repeated_documents_and_shortened_titles_are_reported(tmp_path):
    documents = [DOCUMENTS[0], DOCUMENTS[0], Document("copy", "Town 0", DOCUMENTS[0].text)]
    summary = prepare([*documents, Document("wordy", "Title " * 400, "Text.")], tmp_path).summary()
    assert "Documents that only repeat others: 2." in summary
    assert "long title was shortened: 1." in summary
