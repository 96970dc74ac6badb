import csv
import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ring_jax.corpus import readers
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
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_way_of_saving_gives_the_same_documents(tmp_path, name):
    assert list(readers.read_documents(save(tmp_path, name, SAVED_AS[name]))) == DOCUMENTS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "corpus.parquet")
    assert list(readers.read_documents(tmp_path / "corpus.parquet")) == DOCUMENTS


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
        Document("b/notes.md", "Tarn Bridge", "It fell.\nIt stands."),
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
        ("q.txt", "\nWhen?\n", ()),
        ("q.jsonl", '{"Question": "When?", "answer": 0}', ("0",)),
        ("q.jsonl", '{"question": "When?", "answers": [1911, "May", "May"]}', ("1911", "May")),
        ("q.csv", "question,answers\nWhen?,\"['1911', 'May']\"", ("1911", "May")),
        ("q.csv", 'question,answers\nWhen?,"[""1911""]"', ("1911",)),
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
        {"prompt": "Sing."},
    ]
    save(tmp_path, "general.jsonl", lines(rows))
    save(tmp_path, "LICENSE.txt", "Not an instruction.")
    assert list(readers.read_instructions(tmp_path)) == [Instruction("Add.\n\n1 1", "2")] * 5 + [Instruction("Sing.")]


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
        ("c.jsonl", lines([ROWS[0], ROWS[0]]), "line 2: the id '1' is already used at .*line 1"),
        ("c.jsonl", "\n", "corpus is empty"),
        ("c.jsonl", '{"id": 1, "text": " "}', "corpus is empty"),
        ("c.csv", '\nid,text\n1,"a\nb"\n2,c,d\n', "line 5: found 3 cells under a header of 2"),
        ("c.csv", 'id,text\n1,"a\n2,b\n', "line 2: broken quoting"),
        ("c.csv", "1,a\n2,b\n", "needs a header row"),
        ("c.csv", "text,Text\na,b\n", "two columns named 'text'"),
        ("c.parquet", "text", "as Parquet"),
        ("c.pdf", "text", "not in a known format"),
    ],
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
