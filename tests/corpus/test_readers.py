import contextlib
import csv
import gzip
import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ring_jax.corpus import readers
from ring_jax.corpus.readers import files, formats
from ring_jax.corpus.records import Document, Instruction, Question
from ring_jax.errors import RingError

ROWS = [
    {"id": 1, "title": "Lake Orrin", "text": 'It is deep, cold; and "still".\nIt froze in 1911.'},
    {"id": 2, "title": "", "text": "Café 湖 opened."},
]
DOCUMENTS = [Document(str(row["id"]), row["title"], row["text"]) for row in ROWS]
SQUAD = {
    "version": "1.1",
    "data": [
        {
            "title": "Lake_Orrin",
            "paragraphs": [
                {"context": "It is deep.", "qas": []},
                {
                    "context": "It froze in May. It thawed in May.",
                    "qas": [{"question": "When did it thaw? ", "answers": [{"text": "May", "answer_start": 30}]}],
                },
            ],
        }
    ],
}


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, separator=",", header=("id", "title", "text")):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def save(folder, name, content):
    file = folder / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return file


SAVED_AS = {
    "plain.jsonl": lines(ROWS),
    "bom-crlf.JSONL": "\ufeff" + lines(ROWS).replace("\n", "\r\n\r\n"),
    "lines.json": lines(ROWS),
    "array.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "floats.jsonl": lines([{**row, "id": float(row["id"])} for row in ROWS] + [{}]),
    "plain.csv": table(ROWS),
    "plain.tsv": table(ROWS, "\t"),
    "excel.CSV": "\ufeffsep=;\r\n" + table(ROWS, ";", ("ID", " Title", "Content ")).replace("\n", "\r\n") + ";;\r\n",
    "titled.csv": "\nText\n,,\n" + table(ROWS),
    "mac.csv": table(ROWS).replace("\n", "\r"),
    "packed.jsonl.gz": gzip.compress(lines(ROWS).encode()),
    "packed.CSV.GZ": gzip.compress(table(ROWS).encode()),
    "beir.jsonl": lines({"_id": row["id"], "title": row["title"], "text": row["text"], "metadata": {}} for row in ROWS),
    "flashrag.jsonl": lines({"id": row["id"], "contents": f'"{row["title"]}"\n{row["text"]}'} for row in ROWS),
    "dpr.tsv": table(
        [{key: row[key] for key in ("id", "text", "title")} for row in ROWS], "\t", ("id", "text", "title")
    ),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_way_of_saving_gives_the_same_documents(tmp_path, name):
    assert list(readers.read_documents(save(tmp_path, name, SAVED_AS[name]))) == DOCUMENTS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "corpus.parquet")
    packed = save(tmp_path, "corpus.parquet.gz", gzip.compress((tmp_path / "corpus.parquet").read_bytes()))
    assert (
        list(readers.read_documents(tmp_path / "corpus.parquet")) == list(readers.read_documents(packed)) == DOCUMENTS
    )


@given(st.lists(st.text(min_size=1).filter(lambda text: text == text.strip()), min_size=1), st.sampled_from([None, 1]))
def test_any_text_survives_json(tmp_path_factory, texts, indent):
    rows = [{"text": text} for text in texts]
    file = save(tmp_path_factory.getbasetemp(), "any.json", json.dumps(rows, indent=indent) if indent else lines(rows))
    assert [document.text for document in readers.read_documents(file)] == texts


@given(st.binary(max_size=8) | st.text('{}[]":,\n\\text1', max_size=24), st.sampled_from(files.SUFFIXES), st.booleans())
def test_no_file_crashes_a_reader(tmp_path_factory, content, suffix, packed):
    file = save(tmp_path_factory.getbasetemp(), f"any{suffix}{'.gz' * packed}", content)
    for read in (readers.read_documents, readers.read_questions, readers.read_instructions):
        with contextlib.suppress(RingError):
            assert list(read(file))


@pytest.mark.parametrize("name", ["own.csv", "own.jsonl"])
def test_fields_can_be_mapped(tmp_path, name):
    header = ("Key", "text", "Body HTML")  # Its `text` is the title.
    rows = [dict(zip(header, row.values(), strict=True)) for row in ROWS]
    file = save(tmp_path, name, lines(rows) if name.endswith("l") else table(rows, ";", header))
    mapped = {"id": "key", "title": "text", "text": "Body HTML", "question": "unrelated"}
    assert list(readers.read_documents(file, mapped)) == DOCUMENTS
    with pytest.raises(RingError, match="--field names 'tilte'"):
        list(readers.read_documents(file, mapped | {"title": "tilte"}))


def test_a_glob_names_its_files_from_where_it_starts(tmp_path):
    for name in ("a/x.txt", "a/deep/y.txt", "a/z.md", "a/.hidden/w.txt", "a[1].txt"):
        save(tmp_path, name, "Text.")
    for pattern, ids in {
        "a/**/*.txt": ["deep/y.txt", "x.txt"],
        "a/*.md": ["z.md"],
        "a/deep/**": ["y.txt"],
        "a[1].txt": ["a[1].txt"],
    }.items():
        assert [document.id for document in readers.read_documents(tmp_path / pattern)] == ids
    with pytest.raises(RingError, match="Nothing matches"):
        readers.checksum(tmp_path / "*.csv")


def test_hotpotqa_as_published_and_as_columns(tmp_path):
    asked = {"question": "Where?", "answer": "Tarn"}
    sentences = [["Orrin is a lake."], ["It is deep.", " It lies in Tarn."]]
    rows = [
        asked | {"supporting_facts": [["A", 0], ["B", 1]], "context": [["A", sentences[0]], ["B", sentences[1]]]},
        asked
        | {"supporting_facts": {"title": ["A", "B"], "sent_id": [0, 1]}}
        | {"context": {"title": ["A", "B"], "sentences": sentences}},
    ]
    expected = Question("Where?", ("Tarn",), "B", "It lies in Tarn.")
    assert list(readers.read_questions(save(tmp_path, "hotpot.json", json.dumps(rows)))) == [expected] * 2


@pytest.mark.parametrize("offset", [27, 33, 999])
def test_a_wrong_offset_still_finds_the_answer(offset):
    row = {"question": "When?", "context": "It froze in May. It thawed in May."}
    [question] = readers.questions_from_rows([row | {"answers": [{"text": "May", "answer_start": offset}]}], "rows")
    assert question.reference == "It thawed in May."


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("line.jsonl", lines([{"text": "a" * 2000}])),
        ("bomb.jsonl.gz", gzip.compress(b"a" * 10**6, mtime=0)),
        ("whole.json", json.dumps([{"text": "a"}] * 1000, indent=1)),
        ("book.txt", "Line.\n" * 1000),
        ("cell.csv", 'text\n"' + "Line.\n" * 1000 + '"'),
        ("deep.jsonl", '{"text": "a", "more": ' + "[" * 100 + "]" * 100 + "}"),
    ],
    ids=lambda value: value[:14] if isinstance(value, str) else "",
)
def test_input_past_a_limit_is_refused(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(files, "MAX_ROW_BYTES", 1000)
    monkeypatch.setattr(formats, "MAX_JSON_BYTES", 4000)
    with pytest.raises(RingError, match=rf"{name}.* over the limit"):
        list(readers.read_documents(save(tmp_path, name, content)))


@given(st.lists(st.text('ab,;"\t|\n\u2028湖 ').map(str.strip).filter(bool), min_size=1), st.sampled_from(",;\t|"))
def test_any_cell_survives_csv(tmp_path_factory, texts, separator):
    rows = [{"id": index, "title": "", "text": text} for index, text in enumerate(texts)]
    file = save(tmp_path_factory.getbasetemp(), "cells.csv", table(rows, separator))
    assert [document.text for document in readers.read_documents(file)] == texts


def test_a_folder_is_read_in_order_without_hidden_or_unknown_files(tmp_path):
    save(tmp_path, "b/notes.md", "# Tarn Bridge\r\n\r\nIt fell.\r\nIt stands.\r\n")
    save(tmp_path, "a.txt", "Plain.")
    save(tmp_path, "c.jsonl", '{"text": "No id."}')
    save(tmp_path, "._a.txt", b"\xff")
    save(tmp_path, "photo.png", b"\xff")
    assert list(readers.read_documents(tmp_path)) == [
        Document("a.txt", "a", "Plain."),
        Document("b/notes.md", "b > Tarn Bridge", "It fell. It stands."),
        Document("c.jsonl:1", "", "No id."),
    ]


@pytest.mark.parametrize("indent", [None, 1])
def test_squad_gives_documents_and_questions(tmp_path, indent):
    file = save(tmp_path, "squad.json", json.dumps(SQUAD, indent=indent))
    text = "It is deep.\n\nIt froze in May. It thawed in May."
    assert list(readers.read_documents(file)) == [Document("Lake_Orrin", "Lake Orrin", text)]
    assert list(readers.read_questions(file)) == [
        Question("When did it thaw?", ("May",), "Lake_Orrin", "It thawed in May.")
    ]


@pytest.mark.parametrize(
    ("name", "content", "answers"),
    [
        ("q.jsonl", '{"question": "When?"}', ()),
        ("nq.jsonl", '{"question": "When?", "answer": ["1911", "May"]}', ("1911", "May")),
        ("flashrag.jsonl", '{"id": "q0", "question": "When?", "golden_answers": ["1911"]}', ("1911",)),
        ("q.txt", "\nWhen?\n", ()),
        ("q.jsonl", '{"Question": "When?", "answer": 0}', ("0",)),
        ("q.jsonl", '{"question": "When?", "answers": [1911, "May", "May"]}', ("1911", "May")),
        ("q.csv", "question,answers\nWhen?,\"['1911', 'May']\"", ("1911", "May")),
        ("q.csv", 'question,answers\nWhen?,"[""1911""]"', ("1911",)),
        ("q.csv", "question,answers\nWhen?,['May 1911' 'May']", ("May 1911", "May")),
        ("q.csv", 'question,answers\nWhen?,"[1910, 1911]"', ("1910", "1911")),
        ("q.csv", "question,answers\nWhen?,\"{'text': array(['May'], dtype=object)}\"", ("May",)),
        ("q.csv", "question,answer\nWhen?,[about] 1911", ("[about] 1911",)),
    ],
)
def test_forms_of_answers(tmp_path, name, content, answers):
    assert list(readers.read_questions(save(tmp_path, name, content))) == [Question("When?", answers)]


def test_rows_as_tfds_gives_them():
    row = {
        "id": np.int64(7),
        "title": b"Orrin",
        "context": "Café. It froze in May.".encode(),
        "question": np.array(b"When?", object),
        "answers": {"text": np.array([b"May"], object), "answer_start": np.array([18])},
    }
    assert list(readers.documents_from_rows([row], "set")) == [Document("7", "Orrin", "Café. It froze in May.")]
    assert list(readers.questions_from_rows([row], "set")) == [Question("When?", ("May",), "Orrin", "It froze in May.")]
    with pytest.raises(RingError, match="set, row 2: no 'question'"):
        list(readers.questions_from_rows([row, {"text": "x"}], "set"))


ODD = [7, "text", None, [], [1], ["a"], [{"a": 1}], {"a": 1}]


@pytest.mark.parametrize("name", ["data", "paragraphs", "supporting_facts", "messages", "conversation", "instances"])
def test_a_field_that_is_not_used_changes_nothing(tmp_path, name):
    for read, row, mapped in (
        (readers.read_documents, {"text": "A."}, None),
        (readers.read_documents, {"own": "A."}, {"text": "own"}),
        (readers.read_questions, {"question": "A?", "answer": "B", "title": "C"}, None),
        (readers.read_questions, {"own": "A?"}, {"question": "own"}),
        (readers.read_instructions, {"prompt": "A.", "response": "B."}, None),
    ):
        plain, *others = (
            [*read(save(tmp_path, "a.jsonl", lines([one])), mapped)]
            for one in (row, *(row | {name: value} for value in ODD))
        )
        assert others == [plain] * len(ODD)


def test_a_column_that_python_cannot_hold_is_passed_over(tmp_path):
    seen = pyarrow.array([2**55] * 2, pyarrow.timestamp("ms"))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS).append_column("seen", seen), tmp_path / "a.parquet")
    assert list(readers.read_documents(tmp_path / "a.parquet")) == DOCUMENTS


@pytest.mark.parametrize(
    "text", ["Shut when:\n\t\tit is icy;\n\t\tit is dark.", "Fares\nadult\t4\t5\nchild\t2\t3", "a\tb\tc\nd"]
)
def test_a_quoted_cell_of_a_tsv_keeps_its_tabs_and_lines(tmp_path, text):
    file = save(tmp_path, "a.tsv", table([ROWS[0] | {"text": text}, ROWS[1]], "\t"))
    assert [document.text for document in readers.read_documents(file)] == [text, ROWS[1]["text"]]


def test_an_empty_question_is_left_out_and_counted(tmp_path, capsys):
    file = save(tmp_path, "q.csv", "question,answer\n ,May\nWhen?,June")
    assert [one.question for one in readers.read_questions(file, keep_empty=True)] == ["", "When?"]
    assert [one.question for one in readers.read_questions(file)] == ["When?"]
    assert "Empty questions left out" in capsys.readouterr().err


def test_layouts_of_instructions(tmp_path):
    turns = [
        ("system", "Be kind."),
        ("user", "Add.\n\n1 1"),
        ("assistant", "2"),
        ("user", "Again."),
        ("assistant", "3"),
    ]
    rows = [
        {"prompt": "Add.\n\n1 1", "response": "2"},
        {"instruction": "Add.", "input": "1 1", "output": "2"},
        {"instruction": "Add.", "instances": [{"input": "1 1", "output": "2"}]},
        {"question": "Add.\n\n1 1", "answer": 2},
        {"messages": [{"role": role, "content": content} for role, content in turns]},
        {"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]},
        {"conversations": [{"from": "human", "value": "Add.\n\n1 1"}, {"from": "gpt", "value": "2"}]},
        {"conversations": []},
        {"prompt": "Sing."},
    ]
    save(tmp_path, "general.jsonl", lines(rows))
    save(tmp_path, "LICENSE.txt", "Not an instruction.")
    assert list(readers.read_instructions(tmp_path)) == [Instruction("Add.\n\n1 1", "2")] * 7 + [Instruction("Sing.")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.jsonl", '{"text": "a"}\n\n{"text": \n', r"c\.jsonl, line 3: this is not valid JSON"),
        ("c.json", '[\n{"text": "a"},\n{text}]', r"c\.json, line 3: this is not valid JSON"),
        ("c.jsonl", '{"text": "a"}\n{"words": "b"}', "line 2: no 'text' field. It has: words"),
        ("c.jsonl", '{"text": "a"}\n"b"', "line 2: expected an object"),
        ("c.jsonl", '{"text": ["a"]}', "line 1: 'text' should be text"),
        ("c.jsonl", r'{"text": "\ud800"}', "line 1: 'text' is not valid UTF-8"),
        ("c.jsonl", b'{"text": "a"}\n{"text": "caf\xe9"}', "line 2: this is not UTF-8"),
        ("c.jsonl", lines([ROWS[0], ROWS[1] | {"id": 1}]), "line 2: the id '1' is already used at .*line 1"),
        ("c.jsonl", "\n", "corpus is empty"),
        ("c.jsonl", '{"id": 1, "text": " "}', "corpus is empty"),
        ("c.csv", '\nid,text\n1,"a\nb"\n2,c,d\n', "line 5: found 3 cells under a header of 2"),
        ("c.csv", 'id,text\n1,"a\n2,b\n', "line 2: broken quoting"),
        ("c.csv", "1,a\n2,b\n", "needs a header row"),
        ("c.csv", "text,Text\na,b\n", "two columns named 'text'"),
        ("c.parquet", "text", "as Parquet"),
        ("c.json", "[" * 10**5, "nested over the limit"),
        ("c.txt", "Text.".encode("utf-16-le"), "line 1 has a NUL byte"),
        ("c.jsonl.gz", gzip.compress(lines(ROWS).encode(), mtime=0)[:-12], "Cannot read"),
        ("c.tsv", 'id\ttext\n1\t"Stop\n2\tIt is 6"\n', "line 2: a cell opens with a quote"),
        ("c.odt", "text", "not in a known format"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_names_its_cause(tmp_path, name, content, message):
    with pytest.raises(RingError, match=message):
        list(readers.read_documents(save(tmp_path, name, content)))


@pytest.mark.parametrize(
    "read", [readers.read_documents, readers.read_questions, readers.read_instructions, readers.checksum]
)
def test_a_missing_path_is_reported(tmp_path, read):
    with pytest.raises(RingError, match="does not exist"):
        list(read(tmp_path / "absent.jsonl"))


def test_checksum_follows_content_and_not_location(tmp_path):
    for folder, text in (("a", "One."), ("b", "One."), ("c", "Two.")):
        save(tmp_path, f"{folder}/inner/x.txt", text)
    for inner in ("", "inner/x.txt"):
        a, b, c = (readers.checksum(tmp_path / folder / inner) for folder in "abc")
        assert a == b != c
