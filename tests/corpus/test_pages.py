"""reStructuredText, HTML, DOCX and notebooks."""

import io
import json
import sys
import zipfile

import pytest

from ring_jax.corpus.readers.pages import html, markdown
from ring_jax.errors import RingError

TABLE = "| gate | port |\n| --- | --- |\n| North | 81 |\n| South | 82 |"
EXPECTED = [
    ("Locks", "The gate opens at six."),
    ("Locks > Use", "Run `lock` so:\n\n```\nlock open\n  --now\n```"),
    ("Locks > Ports", TABLE),
    ("Locks > Care", "Do this:\n- Oil it.\n- Dry it."),
]
RST = """\
:orphan:

.. _locks:

=====
Locks
=====

.. A remark.
.. |when| replace:: six

The :ref:`gate <gates>` `opens <https://example.org>`_
at |when|.

.. toctree::
   :hidden:

   gates

Use
---

Run :func:`~canal.lock` so:

.. code-block::
   :linenos:

   lock open
     --now

Ports
-----

.. list-table::
   :header-rows: 1

   * - gate
     - port
   * - North
     - 81
   * - South
     - 82

Care
----

.. custom-box::

   Do this:

   * Oil it.
   * Dry it.
"""
HTML = """\
<!doctype html><title>Locks | Canal</title><link rel=canonical href="https://example.org/locks">
<script>let a = "<p>No.</p>"</script>
<header><h1>Canal</h1></header><nav><a href=/>Home</a></nav><div class="cookie-banner">We use cookies.</div>
<h1>Locks<a class=headerlink href=#locks>¶</a></h1>
<p>The <b>ga</b>te <!-- opens at six.
--><a
  href="x">opens</a><img alt="A pic."> at&#32;six<sup><a href=#n>1</a></sup>.
<h2>Use</h2><p>Run <code>lock</code> so:<pre><span>lock</span> open
  --now</pre><button>Copy</button>
<h2>Ports</h2><table><tr><td>gate<td>port
<tr><td>North<td>81
<tr><td><p>South</p><td>82</table>
<footer>All rights reserved.</footer></body></html>
<h2>Care</h2>Do this:<ul><li>Oil it.
<li>Dry it.</ul>
"""


def docx():
    def paragraph(text, style="Normal"):
        runs = "".join(f'<w:r><w:t xml:space="preserve">{part}</w:t></w:r>' for part in text.split("~"))
        return f'<w:p><w:pPr><w:pStyle w:val="{style.replace(" ", "")}"/></w:pPr>{runs}</w:p>'

    rows = (["gate", "port"], ["North", "81"], ["South", "82"])
    table = "".join(f"<w:tr>{''.join(f'<w:tc>{paragraph(cell)}</w:tc>' for cell in row)}</w:tr>" for row in rows)
    body = [
        *(paragraph("Locks", "Title"), paragraph("Use 1", "toc 1"), paragraph("The ga~te opens at six.")),
        *(paragraph("Use", "heading 1"), paragraph("Run `lock` so:")),
        *(paragraph("lock open", "Code"), paragraph("  --now", "Code")),
        *(paragraph("Ports", "heading 1"), f"<w:tbl>{table}</w:tbl>", paragraph("Care", "heading 1")),
        *(paragraph("Do this:"), paragraph("Oil it.", "List Bullet"), paragraph("Dry it.", "List Bullet")),
    ]
    styles = (
        f'<w:style w:type="paragraph" w:styleId="{name.replace(" ", "")}"><w:name w:val="{name}"/></w:style>'
        for name in ("Normal", "Title", "toc 1", "heading 1", "Code", "List Bullet")
    )
    space, packed = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"', io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("word/document.xml", f"<w:document {space}><w:body>{''.join(body)}</w:body></w:document>")
        archive.writestr("word/styles.xml", f"<w:styles {space}>{''.join(styles)}</w:styles>")
    return packed.getvalue()


def notebook(*outputs):
    cells = [
        {"cell_type": "markdown", "source": ["# Locks\n", "The gate opens at six.\n", "## Use\n", "Run `lock` so:"]},
        {"cell_type": "code", "source": "lock open\n  --now", "outputs": [*outputs], "execution_count": 1},
        {"cell_type": "markdown", "source": f"## Ports\n{TABLE}\n\n## Care\nDo this:\n* Oil it.\n* Dry it."},
    ]
    return json.dumps(
        {"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": [one | {"metadata": {}} for one in cells]}
    )


PLOT = {"output_type": "display_data", "metadata": {}, "data": {"image/png": "AAAA", "text/plain": "A figure"}}
FILES = {"a.rst": RST, "a.html": HTML, "a.docx": docx(), "a.ipynb": notebook(PLOT)}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_units(units, name):
    assert units(name, FILES[name]) == EXPECTED


@pytest.mark.parametrize(
    ("name", "lines", "url"),
    [
        ("a.rst", [(12, 13), (23, 29), (37, 42), (49, 52)], None),
        ("a.html", [(5, 7), (8, 9), (10, 12), (14, 15)], "https://example.org/locks"),
        ("a.docx", [None] * 4, None),
        ("a.ipynb", [None] * 4, None),
    ],
)
def test_lines_are_the_files_own_or_unknown(prepared, name, lines, url):
    data = prepared({name: FILES[name]})
    locations = [data.catalog.location(unit) for unit in data.units]
    assert [(one.file, one.lines, one.url) for one in locations] == [(name, span, url) for span in lines]


def test_a_notebook_keeps_short_output_without_its_colours(units):
    printed = ({"output_type": "stream", "name": "stdout", "text": text} for text in ("\x1b[1mOpen\n", "log\n" * 999))
    assert units("a.ipynb", notebook(*printed))[1][1].endswith("--now\n```\n\n```output\nOpen\n```")


def test_what_is_hidden_is_left_out_unless_a_click_shows_it(units):
    page = "<title>Locks - Canal</title><header><h1>Locks</h1></header><ul class=menu><li><a href=/>Home</a></ul>"
    page += "<p hidden>Old.<div role=tabpanel hidden>Open it.</div><ul class=menu><li>Tea</ul>"
    assert units("a.html", page) == [("Locks", "Open it.\n- Tea")]


def test_a_notebook_from_colab_keeps_its_values(units):
    data = {"text/plain": "'Open'", "application/vnd.google.colaboratory.intrinsic+json": {"type": "string"}}
    assert units("a.ipynb", notebook(PLOT | {"data": data}))[1][1].endswith("```output\n'Open'\n```")


def test_a_header_or_an_aside_that_leads_nowhere_is_content(units):
    page = "<header><h1>Locks</h1><p>For keepers.</header><aside><a href=/>Home</a></aside><aside>Wear boots.</aside>"
    page += "<div class=page-header><h2>Use</h2></div><div id=header><a href=/>Canal</a></div>"
    page += "<p>Press <button>Open</button> 2<sup>n+1</sup> times on the 1<sup>st</sup>."
    assert units("a.html", page) == [
        ("Locks", "For keepers.\n\nWear boots."),
        ("Locks > Use", "Press Open 2^(n+1) times on the 1st."),
    ]


def test_a_role_that_is_no_reference_keeps_all_its_text(units):
    [(_, content)] = units("a.rst", "In :file:`~/.lock/a.ini` or `~/b.c`, put :code:`!x` and :samp:`cp <a>`")
    assert content == "In `~/.lock/a.ini` or ~/b.c, put `!x` and `cp <a>`"


@pytest.mark.parametrize("part", ["thead", "tbody"])
def test_a_cell_that_spans_others_is_said_in_each(units, part):
    rows = f"<{part}><tr><th rowspan=2>gate<th colspan=2>port<tr><th>in<th>out</{part}><tr><td rowspan=2>N<td>1<td>2"
    [(_, content)] = units("a.html", f"<table>{rows}<tr><td colspan=2>a|b</table>")
    assert content == "| gate | port in | port out |\n| --- | --- | --- |\n| N | 1 | 2 |\n| N | a\\|b | a\\|b |"


def test_a_table_with_no_header_is_a_list(units):
    expected = [("a", "- depth: 3 m\n- width: 5 m")]
    assert units("a.html", "<table><tr><th>depth<td>3 m<tr><th>width<td>5 m</table>") == expected
    assert units("a.rst", "===== ===\ndepth 3 m\nwidth 5 m\n===== ===") == expected


def test_what_is_said_of_a_function_goes_under_its_name(units):
    text = ".. py:function:: fill(level)\n\n   Fills it.\n\n   .. deprecated:: 2.0\n\nThat is all."
    assert units("a.rst", text) == [
        ("a > fill", "`fill(level)`:\nFills it.\n\nDeprecated since version 2.0"),
        ("a", "That is all."),
    ]


def test_rst_opens_no_other_file_and_keeps_what_it_cannot_parse(units, tmp_path):
    (secret := tmp_path / "secret.txt").write_text("hidden,words")
    text = f".. include:: {secret}\n\n.. csv-table::\n   :file: {secret}\n\n+---+\n| broken table |\n+--+\n"
    contents = "".join(content for _, content in units("a.rst", text))
    assert "broken table" in contents and "hidden" not in contents


def test_a_missing_extra_stops_the_command_and_names_it(prepared, monkeypatch):
    monkeypatch.delitem(sys.modules, "ring_jax.corpus.readers.pages.docx", raising=False)
    monkeypatch.setitem(sys.modules, "mammoth", None)
    with pytest.raises(RingError, match=r"b\.docx needs an extra.*\[documents\]"):
        prepared({"a.md": "Text.", "b.docx": docx()})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.docx", docx()[:-40], "as DOCX"),
        ("a.ipynb", '{"nbformat": 4, "cells": 3}', "as a notebook"),
        ("a.ipynb", "[]", "as a notebook"),
        ("a.pdf", "%PDF-1.4", "as PDF"),
        ("a.html", "<div>" * 3000 + "Deep.", "nested too deeply"),
        ("a.html", "<p>Long.</p>" * 3000, "over the limit"),
        ("a.md", "Long.\n" * 4000, "over the limit"),
    ],
    ids=lambda value: str(value)[:15],
)
def test_a_broken_page_is_listed_with_its_cause(prepared, monkeypatch, name, content, message):
    monkeypatch.setattr(html, "MAX_TREE_BYTES", 20_000)
    monkeypatch.setattr(markdown, "MAX_BYTES", 20_000)
    assert message in prepared({name: content, "b.md": "Text."}).summary()
