"""Tables, code and lists, in Markdown, in text files and in rows alike."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ring_jax.corpus.records import Document
from ring_jax.corpus.text.cutting import Cutter
from ring_jax.corpus.text.plain import plain_blocks
from ring_jax.corpus.text.units import count_characters

HEADER = "| service | note | port |\n| --- | --- | --- |"
ROWS = [f"| s{number} | It starts. It stops. | {8000 + number} |" for number in range(60)]


@pytest.fixture(params=["a.md", "a.txt", "a.jsonl"])
def contents(request, units):
    def cut(text, limit=1024):
        saved = json.dumps({"text": text}) if request.param == "a.jsonl" else text
        return [content for _, content in units(request.param, saved, max_unit_length=limit)]

    return cut


def test_a_table_is_cut_between_rows_and_every_part_names_the_columns(contents):
    first, *rest = contents(f"These are the ports.\n\n{HEADER}\n" + "\n".join(ROWS), 300)
    assert first.startswith(f"These are the ports.\n\n{HEADER}\n") and all(part.startswith(HEADER) for part in rest)
    assert [row for part in (first, *rest) for row in part.partition(HEADER)[2].strip().split("\n")] == ROWS


def test_a_row_that_is_too_long_is_spelled_out_under_its_name(contents):
    notes = [f"Note {number} is long." for number in range(20)]
    parts = contents(f"{HEADER}\n| mail | {' '.join(notes)} | 25 |\n{ROWS[0]}", 160)
    assert all(part.startswith("service: mail\n") for part in parts[:-1])
    assert all(any(re.search(f"note: .*{note}", part) for part in parts) for note in notes)
    assert any("port: 25" in part for part in parts) and parts[-1].endswith(f"{HEADER}\n{ROWS[0]}")


@pytest.mark.parametrize(
    "block", ["```sh\nlock open\n\nlock wait. Then\n\nlock shut\n```", "- Open. Wait.\n- Shut. Go.\n- Rest."]
)
def test_code_and_lists_stay_whole_with_their_introduction(contents, block):
    for limit in (1024, 120):
        found = contents(f"{'It is a very old lock. ' * 5}Work it so:\n\n{block}\n\nIt is done. Go home.", limit)
        assert any(re.search(f"Work it so:\n+{re.escape(block)}", content) for content in found)


def test_long_code_is_cut_at_blank_lines_and_each_part_is_fenced(contents):
    functions = [f"def f{number}():\n    a = {number}\n    return a" for number in range(12)]
    parts = contents("```py\n" + "\n\n".join(functions) + "\n```", 200)
    assert len(parts) > 1 and all(part.startswith("```py\ndef ") and part.endswith("return a\n```") for part in parts)
    assert "\n\n".join(part[6:-4] for part in parts) == "\n\n".join(functions)


def test_a_long_list_is_cut_between_its_outer_items(contents):
    items = [f"{number}. Turn it. Wait.\n  - Look.\n  - Listen." for number in range(1, 10)]
    parts = contents("\n".join(items).replace("  -", "   -"), 200)
    assert len(parts) > 1 and "\n".join(parts).replace("   -", "  -") == "\n".join(items)
    assert all(part[0].isdigit() for part in parts)


@pytest.mark.parametrize("name", ["a.md", "a.txt"])
@pytest.mark.parametrize("sentences", [1, 2, 4])
def test_an_edit_changes_few_units(units, name, sentences):
    paragraphs = [" ".join(f"Fact {number} has part {part}." for part in range(sentences)) for number in range(90)]
    before = set(units(name, "\n\n".join(paragraphs)))
    paragraphs[4] += " One more."
    assert 1 <= len(set(units(name, "\n\n".join(paragraphs))) - before) <= 3


def test_a_new_row_changes_few_parts_of_a_table(units):
    rows = [f"| s{number} | It starts. | {8000 + number} |" for number in range(600)]
    before, after = (set(units("a.md", "\n".join([HEADER, *some]))) for some in (rows[1:], rows))
    assert len(before) > 20 and len(after - before) <= 3


PIECES = [
    "It rained",
    " hard",
    ". ",
    ":",
    "下雨。",
    "\n",
    "\n\n",
    "\n```\n",
    "\n- ",
    "\n  - ",
    " | ",
    f"\n{HEADER}\n",
    "x" * 70,
]


@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join), st.integers(60, 300))
def test_units_fit_and_lose_no_letter(text, limit):
    blocks = [*plain_blocks(text, 1)]
    cuts = Cutter(Document("d", "", text), "", limit, count_characters).cut(blocks, 3)
    assert all(cut.length == len(cut.unit.text) <= limit for cut in cuts)
    assert "".join(f"{block.gap}{block}" for block in blocks) == text[: sum(len(one.gap + str(one)) for one in blocks)]
    kept = iter("".join(cut.unit.content for cut in cuts))
    assert all(letter in kept for block in blocks for letter in block.text if letter.isalpha())
