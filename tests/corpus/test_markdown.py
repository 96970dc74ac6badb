import pytest
from hypothesis import given
from hypothesis import strategies as st

from ring_jax.corpus.readers.pages import markdown
from ring_jax.errors import RingError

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


@pytest.mark.parametrize("text", [GUIDE, "\ufeff" + GUIDE.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_a_unit_is_titled_by_its_headings(units, text):
    assert units("guide.md", text) == [
        ("Ferry: a guide", "Read this first."),
        ("Ferry: a guide > Fares > Children", "They ride free.\n\n```sh\n# not a heading\nferry --fare\n```\n\nGeese"),
        ("Ferry: a guide > Timetable", "| day | hour |\n| --- | --- |\n| Monday | dawn |"),
    ]


@pytest.mark.parametrize(
    "opening",
    [
        "# Lock keeping",
        "#\tLock keeping ###",
        "Lock keeping\n===",
        "# **Lock** `keeping` {#locks}",
        r"# Lock keeping \{#locks}",
        "# Lock keeping {/* #locks */}",
        "# [Lock keeping](https://example.org/a) <a name='top'></a> ![badge](b.svg)",
        "<!-- A licence. -->\n[![badge](b.svg)](c)\n\n# Lock&nbsp;keeping",
        '<h1 align="center">\n  <img src="logo.png"> Lock keeping\n</h1>',
        "---\ntitle: Lock\n  keeping\n---",
        "---\ntitle: >-\n  Lock\n  keeping\ntags: [a,\nb]\n---",
        '---\n"Title": "Lock\\u0020keeping" # A remark.\n...',
        "---\nseo:\n  title: Other\ntitle: 'Lock keeping'\n---\n\n&nbsp;\n\n# Lock keeping",
        "---\ntitle: Lock keeping\nnote: not: YAML\n---\n## Lock Keeping",
        "---\ntitle: Lock\n---\n# Lock keeping",
        '+++\ntitle = "Lock keeping"\n[extra]\ntitle = "Other"\n+++',
        "import Map from './map'\n\n# Lock keeping",
    ],
)
def test_every_spelling_gives_the_same_title(units, opening):
    assert units("page.md", f"{opening}\n\nOpen it.") == [("Lock keeping", "Open it.")]


def test_a_title_names_its_folder_whatever_the_other_pages_are(prepared):
    files = {"v1/setup.md": "# Setup\nOld.", "locks/index.md": "Index.", "weirs/README.md": "# Weirs\nA.\n# Care\nB."}
    titles = ["locks", "v1 > Setup", "Weirs", "Weirs > Care"]
    assert [unit.title for unit in prepared(files).units] == titles
    more = prepared(files | {"x/v2/setup.md": "# Setup\nNew."})
    assert [unit.title for unit in more.units] == [*titles, "x/v2 > Setup"]


def test_rules_are_not_front_matter_and_chapters_stand_side_by_side(units):
    assert "The ferry is late." in units("a.md", "---\n\nThe ferry is late.\n\n---\n\nIt sank.")[0][1]
    assert "The fare is 4." in units("a.md", "---\nNote: no Sundays.\n\nThe fare is 4.\n\n---\n\nMore.")[0][1]
    assert [title for title, _ in units("a.md", "# Cats\nPurr.\n# Dogs\nBark.")] == ["a > Cats", "a > Dogs"]
    assert units("a.md", "---\ntitle: 1.10\n---\nOut.") == [("1.10", "Out.")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.md", "The **gate** [opens](https://example.org/a.b?c. 'D. E')\nat <b>six</b>![Pic. One](p.png)."),
        ("a.md", "The gate <!-- Is it? Yes. -->opens at [six][s].\n\n[s]: https://example.org"),
        ("a.md", f"![](data:image/png;base64,{'AB/+' * 999})\n\nThe gate opens at six.\n\n***\n\n<br>"),
        ("a.md", "- [Gates](#gates)\n  - [Hours](#hours)\n\n[TOC]\n\n(gates)=\nThe gate opens at six."),
        ("a.md", "<style>\np { color: red }\n\n</style>\n\n> The gate opens at six."),
        ("a.md", "::::tip\n:::note\nThe gate opens at six.\n:::\n::::"),
        ("a.md", "!!! note\n\n    The gate opens\n    at six."),
        ("a.md", "```{note}\n:class: wide\n\nThe gate opens at six.\n```\n\n```{toctree}\nlocks\n```"),
        ("a.md", "{% raw %}\n{{< hint >}}\nThe gate opens at six.\n{: .wide }\n{{< /hint >}}"),
        ("a.md", "<Card>\n  <Body>\n\n    The gate opens at six.\n\n  </Body>\n</Card>"),
        ("a.mdx", "import {\n  A,\n} from 'a';\nexport const b = {\n  c: '}',\n\n  d: 1,\n}\n\nThe gate opens at six."),
        ("a.mdx", "<Map\n  on={() => a > b}\n\n  at={{ x: 1 }}\n/>\n\n{/* A.\n\nB. */}\nThe gate opens at six."),
        ("a.mdx", "<div style={{ top: 1 }}>\nThe <Hi to={[1, 2]}>gate</Hi> opens{' '}at **six**.\n</div>\n\n{year}"),
    ],
)
def test_markup_is_not_content_and_cuts_no_sentence(units, name, text):
    assert units(name, text, sentences_per_unit=1) == [("a", "The gate opens at six.")]


@pytest.mark.parametrize(
    "text",
    [
        "Give <your name> a List<String>, and a <title> or <script> too.",
        "So 2*3*4 is what __init__ gives for $a_1 * b_1 * c$, or $5 and $6.",
        "It is ~~four~~ five {a, b}.",
        "Copy <input> to <dir> at <address>, and drop <table> there.",
        "Print {{.Name}} for ${#list} or {.md} files.",
        "It takes *.py or src/*.md files.",
        "Type `a. B` now.",
        "import duties from the port are low.",
        "闸门六点开。",
    ],
)
def test_what_only_looks_like_markup_is_kept(units, text):
    assert units("a.md", text.replace("六", "\n六"), sentences_per_unit=1) == [("a", text)]


@pytest.mark.parametrize(
    "line", ["<title> names a tab.", "<script> runs it.", "- <style> is CSS.", '<iframe src="a">', "<username>"]
)
@pytest.mark.parametrize("later", ["", "\n\n```\n</title></script></style></iframe>\n```"])
def test_a_tag_that_is_never_closed_hides_nothing(units, line, later):
    found = units("a.md", f"{line}\n\n## Use\n\nOpen it.{later}")
    assert "\n\n".join(content for _, content in found) == f"{line}\n\nOpen it.{later}" and found[-1][0] == "a > Use"


CODE = "# Open\n<Gate a>\n  [^a-z]: *b* c\n</Gate>"


@pytest.mark.parametrize(
    ("text", "language"),
    [
        (f"```\n{CODE}\n```", ""),
        ("    " + CODE.replace("\n", "\n    "), ""),
        (f"```{{python}}\n{CODE}\n```", "python"),
        (f"{{% highlight ruby linenos %}}\n{CODE}\n{{% endhighlight %}}", "ruby"),
        (f'{{{{< highlight go "linenos=table" >}}}}\n{CODE}\n{{{{< / highlight >}}}}', "go"),
    ],
)
def test_every_spelling_of_code_keeps_it_as_it_was_typed(units, text, language):
    assert units("a.md", f"{text}\n\n[^1]: Note") == [("a", f"```{language}\n{CODE}\n```\n\n[^1]: Note")]


def test_only_real_nesting_is_too_deep(units):
    assert len(units("a.md", "<p>Shut.</p>\n\n" * 900 + "Open\n" * 900)) > 3
    with pytest.raises(RingError, match="nested too deeply"):
        units("a.md", "Shut.\n\n" + "> " * 50 + "Open.")


def test_a_bar_in_a_cell_loses_nothing(units):
    [(_, content)] = units("a.md", "a | b\n-|-\n`x | y` | 1\nz | 2 | 3")
    assert content.split("\n")[2:] == [r"| `x \| y` | 1 |", r"| z | 2 \| 3 |"]


def test_a_tab_names_its_code(units):
    expected = [("a", "apt:\n```sh\napt install lock\n```")]
    assert units("a.md", '=== "apt"\n\n    ```sh\n    apt install lock\n    ```') == expected
    tabs = '<Tabs>\n  <Tab label="apt">\n    ```sh\n    apt install lock\n    ```\n  </Tab>\n</Tabs>'
    assert units("a.mdx", tabs) == expected


def test_a_long_file_is_parsed_in_parts_with_the_same_result(monkeypatch):
    part = (
        "## Part {0}\n\nSee [it][far].\nAnd {0}.\n\n- a\n- b\n\n```\nx\n\ny\n```\n\n| a | b |\n|-|-|\n| {0} | c |\n\n"
    )
    text = "".join(map(part.format, range(9))) + "[far]: https://example.org\n"
    whole = markdown.markdown_blocks(text, 1)
    for window in (40, 77, 130):
        monkeypatch.setattr(markdown, "WINDOW", window)
        assert markdown.markdown_blocks(text, 1) == whole


@pytest.mark.parametrize(
    ("head", "row", "foot"), [("| a | b |\n| --- | --- |\n", "| r{} | c |", ""), ("```\n", "# r{}", "\n```")]
)
def test_a_block_that_is_longer_than_a_part_keeps_its_head(monkeypatch, head, row, foot):
    monkeypatch.setattr(markdown, "WINDOW", 60)
    rows = [*map(row.format, range(50))]
    blocks = markdown.markdown_blocks(head + "\n".join(rows) + foot + "\n", 1)
    assert len(blocks) > 1 and {block.head for block in blocks} == {head}
    assert [line for block in blocks for line in block.text.split("\n")] == rows
    assert blocks[1].place(len(blocks[1].text) - 9).last > blocks[0].place(0).last


MARKS = [
    *'\n\n\n <>{}|`*-#:[]$\t\\"',
    "    ",
    "```",
    ":::",
    "!!! a",
    "<A",
    "</A>",
    "<td>",
    "<pre>",
    "<li>",
    "<table><tr>",
    "a",
]


@given(st.lists(st.sampled_from(MARKS), max_size=25).map("".join), st.booleans())
def test_no_markup_crashes_the_reader_or_gives_a_line_outside_the_file(text, mdx):
    for block in markdown.markdown_blocks(text + "\n", 1, mdx=mdx):
        assert all(0 <= place.first <= place.last <= text.count("\n") + 1 for place in block.places)
