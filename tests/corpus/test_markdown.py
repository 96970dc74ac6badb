import pytest

from ring_jax.corpus import readers
from ring_jax.corpus.prepare import prepare

GUIDE = """\
---
title: "Ferry: a guide"
draft: true
---
Read this first.

## Fares
### Children
They ride free.

```sh
# not a heading
ferry --fare
```

### Geese

Timetable
---------

| day | hour |
| --- | --- |
| Monday | dawn |
"""


def units(tmp_path, text):
    (tmp_path / "docs" / "sub").mkdir(parents=True)
    (tmp_path / "docs" / "sub" / "guide.md").write_bytes(text.encode())
    return list(prepare(readers.read_documents(tmp_path / "docs"), tmp_path / "data").units)


@pytest.mark.parametrize("text", [GUIDE, "\ufeff" + GUIDE.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_a_unit_is_titled_by_its_headings(tmp_path, text):
    found = units(tmp_path, text)
    assert {unit.source for unit in found} == {"sub/guide.md"}
    by_title = {unit.title: "".join(one.content for one in found if one.title == unit.title) for unit in found}
    assert {title: "".join(text.split()) for title, text in by_title.items()} == {
        "Ferry: a guide": "Readthisfirst.",
        "Ferry: a guide > Fares > Children": "Theyridefree.```sh#notaheadingferry--fare```",
        "Ferry: a guide > Fares > Geese": "Geese",
        "Ferry: a guide > Timetable": "|day|hour||---|---||Monday|dawn|",
    }


def test_text_between_two_rules_is_not_front_matter(tmp_path):
    found = units(tmp_path, "---\n\nThe ferry is late.\n\n---\n\nIt sank.")
    assert "The ferry is late." in found[0].content


def test_prose_that_starts_like_a_key_is_kept_and_chapters_stand_side_by_side(tmp_path):
    found = units(tmp_path, "---\nNote: no Sundays.\n\nThe fare is 4 euros.\n\n---\n\nMore.")
    assert "The fare is 4 euros." in "".join(unit.content for unit in found)
    found = units(tmp_path / "book", "# Cats\nThey purr.\n# Dogs\nThey bark.")
    assert [unit.title for unit in found] == ["guide > Cats", "guide > Dogs"]
