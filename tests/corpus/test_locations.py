"""A unit's source names the place in the user's own file."""

import json
import re

import pytest

from ring_jax.corpus.prepare import prepare
from ring_jax.corpus.records import Document, Location, Precut, Unit

URL = "https://example.org/weir"


@pytest.fixture
def located(prepared):
    def locate(files, mapped=None, **settings):
        data = prepared(files, mapped, **settings)
        return {unit.content: data.catalog.location(unit) for unit in data.units}

    return locate


@pytest.mark.parametrize("name", ["a/b.md", "a/b.mdx", "a/b.txt"])
def test_a_unit_gives_its_own_lines_of_the_file(located, name):
    top = "# Weirs\n\n\n\n" if name.endswith("txt") else f"---\ntitle: Weirs\ncanonical: {URL}\n---\n"
    text = f"{top}\nOne is\nold. Two\nis old.\nOne is\nnew.\n\n\nRun:\n\n```\nx\n\n}}\n```\n\nA:\n- b\n- c"
    found = located({name: "\ufeff" + text.replace("\n", "\r\n")}, sentences_per_unit=1)
    assert [one.lines for one in found.values()] == [(6, 7), (7, 8), (9, 10), (13, 19), (21, 23)]
    assert {(one.file, one.url) for one in found.values()} == {(name, None if name.endswith("txt") else URL)}


def test_a_part_of_a_table_gives_the_lines_of_its_rows(located):
    rows = [f"| row | {line} |" for line in range(3, 40)]
    found = located({"a.md": "\n".join(["| name | line |", "|-|-|", *rows])}, max_unit_length=200)
    for content, location in found.items():
        first, *_, last = map(int, re.findall(r"\d+", content) * 2)
        assert location.lines == (1 if first == 3 else first, last)


def test_a_line_that_the_parser_cannot_count_is_never_guessed(located):
    found = located({"a.html": "<p>It is.</p>" + "\n" * 70_000 + "<p>Far.<h2>B</h2><p>It was."}, sentences_per_unit=1)
    assert found["It is."].lines == (1, 1)
    assert {found["Far."].lines, found["It was."].lines} <= {None, (70_001, 70_001)}


def test_a_row_gives_its_lines_and_url(located):
    files = {
        "a/rows.jsonl": f'\n{{"text": "One."}}\n\n{{"text": "Two.", "URL": "{URL}"}}\n',
        "rows.csv": f'Exported\r\n\r\ntext,url\r\n"Three\r\nlines\r\nlong.",{URL}\r\n\r\nFour.,\r\n',
        "whole.json": json.dumps([{"text": "Five."}], indent=1),
    }
    assert located(files) == {
        "One.": Location("a/rows.jsonl", (2, 2)),
        "Two.": Location("a/rows.jsonl", (4, 4), url=URL),
        "Three\nlines\nlong.": Location("rows.csv", (4, 6), url=URL),
        "Four.": Location("rows.csv", (8, 8)),
        "Five.": Location("whole.json"),
    }


def test_the_url_can_be_mapped(located):
    found = located({"rows.csv": f"text,url,url,link\nOne.,a,b,{URL}"}, {"url": "link"})
    assert found["One."].url == URL


@pytest.mark.parametrize("url", [7, None, [URL], {"href": URL}, "javascript:alert(1)", f"{URL}\x1b[2J", f"{URL}\ud800"])
def test_an_odd_url_changes_nothing_else(located, url):
    rows = [{"id": 1, "text": "One.", "url": url}, {"id": 1, "text": "One.", "url": URL}]
    found = located({"rows.jsonl": "\n".join(map(json.dumps, rows))})
    assert found == {"One.": Location("rows.jsonl", (1, 1))}


def test_an_uncut_document_is_one_unit_and_keeps_its_location(tmp_path):
    text, location = "A. B. C. D.\n\n```\ncode\n\n" * 99, Location("a.md", (3, 9))
    data = prepare([Precut.of("a", [(Unit("A > A", text), location)])], tmp_path)
    [unit] = data.units
    assert (unit.title, unit.content, data.catalog.location(unit)) == ("A > A", text, location)
    assert list(data.documents) == [Document("a", "A > A", text)]
