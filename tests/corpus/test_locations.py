"""A unit's source names the place in the user's own file."""

import json

import pytest

from ring_jax.corpus import readers
from ring_jax.corpus.prepare import prepare
from ring_jax.corpus.records import Document, Location, Uncut

URL = "https://example.org/weir"


def located(tmp_path, files, mapped=None):
    for name, text in files.items():
        (tmp_path / "docs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "docs" / name).write_bytes(text.encode())
    data = prepare(readers.read_documents(tmp_path / "docs", mapped), tmp_path / "data")
    return {unit.content: data.catalog.location(unit) for unit in data.units}


def test_a_row_gives_its_lines_and_url(tmp_path):
    files = {
        "a/rows.jsonl": f'\n{{"text": "One."}}\n\n{{"text": "Two.", "URL": "{URL}"}}\n',
        "rows.csv": f'Exported\r\n\r\ntext,url\r\n"Three\r\nlines\r\nlong.",{URL}\r\n\r\nFour.,\r\n',
        "whole.json": json.dumps([{"text": "Five."}], indent=1),
    }
    assert located(tmp_path, files) == {
        "One.": Location("a/rows.jsonl", (2, 2)),
        "Two.": Location("a/rows.jsonl", (4, 4), url=URL),
        "Three\nlines\nlong.": Location("rows.csv", (4, 6), url=URL),
        "Four.": Location("rows.csv", (8, 8)),
        "Five.": Location("whole.json"),
    }


def test_the_url_can_be_mapped(tmp_path):
    found = located(tmp_path, {"rows.csv": f"text,url,url,link\nOne.,a,b,{URL}"}, {"url": "link"})
    assert found["One."].url == URL


@pytest.mark.parametrize("url", [7, None, [URL], {"href": URL}, "javascript:alert(1)", f"{URL}\x1b[2J", f"{URL}\ud800"])
def test_an_odd_url_changes_nothing_else(tmp_path, url):
    rows = [{"id": 1, "text": "One.", "url": url}, {"id": 1, "text": "One.", "url": URL}]
    found = located(tmp_path, {"rows.jsonl": "\n".join(map(json.dumps, rows))})
    assert found == {"One.": Location("rows.jsonl", (1, 1))}


def test_an_uncut_document_is_one_unit_and_keeps_its_location(tmp_path):
    text, location = "A. B. C. D.\n\n```\ncode\n\n" * 99, Location("a.md", (3, 9))
    data = prepare([Uncut("a", "A > A", text, location)], tmp_path)
    [unit] = data.units
    assert (unit.title, unit.content, data.catalog.location(unit)) == ("A > A", text, location)
    assert list(data.documents) == [Document("a", "A > A", text)]
