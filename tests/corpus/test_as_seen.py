"""What a reader sees in a file is kept, and what is hidden from them is not. `test_pdf.py` has the PDFs."""

import io
import zipfile

import openpyxl
import pptx
import pytest

from ring_jax.corpus import readers
from ring_jax.errors import RingError

OPENING = "The lock opens at six in the morning."
SPACES = " ".join(
    f'xmlns:{prefix}="http://schemas.{name}"'
    for prefix, name in (
        ("w", "openxmlformats.org/wordprocessingml/2006/main"),
        ("m", "openxmlformats.org/officeDocument/2006/math"),
        ("w14", "microsoft.com/office/word/2010/wordml"),
    )
)


@pytest.fixture
def text(units):
    return lambda name, content: "\n".join(own for _, own in units(name, content))


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def box(ticked):
    own = f'<w:sdtPr><w14:checkbox><w14:checked w14:val="{ticked}"/></w14:checkbox></w:sdtPr>'
    return f"<w:sdt>{own}<w:sdtContent>{run('☐☒'[ticked])}</w:sdtContent></w:sdt>"


def docx(*paragraphs):
    body, packed = "".join(f"<w:p>{one}</w:p>" for one in (run(OPENING), *paragraphs)), io.BytesIO()
    level = '<w:lvl w:ilvl="0"><w:start w:val="1"/><w:numFmt w:val="decimal"/></w:lvl>'
    numbering = f'<w:abstractNum w:abstractNumId="0">{level}</w:abstractNum>'
    numbering += '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("word/document.xml", f"<w:document {SPACES}><w:body>{body}</w:body></w:document>")
        archive.writestr("word/numbering.xml", f"<w:numbering {SPACES}>{numbering}</w:numbering>")
    return packed.getvalue()


STEP = '<w:pPr><w:numPr><w:ilvl w:val="0"/><w:numId w:val="1"/></w:numPr></w:pPr>'
FIELD = f'<w:fldSimple w:instr="DATE">{run("4 June")}</w:fldSimple>'
HALF = "<m:f><m:num><m:r><m:t>w</m:t></m:r></m:num><m:den><m:r><m:t>2</m:t></m:r></m:den></m:f>"


@pytest.mark.parametrize(
    ("paragraphs", "expected"),
    [
        ([box(1) + run(" Dogs may board."), box(0) + run(" Goats may board.")], "[ ] Goats may board."),
        ([run("Dated ") + FIELD + run(" in Orvale.")], "Dated 4 June in Orvale."),
        ([run("The toll is ") + f"<m:oMath>{HALF}</m:oMath>" + run(" crowns.")], "The toll is w/2 crowns."),
        ([run("It holds 10") + run("7", '<w:vertAlign w:val="superscript"/>') + run(" litres.")], "10^7 litres"),
        ([run("Tolls are ") + run("not really ", "<w:vanish/>") + run("due.")], "Tolls are due."),
        ([STEP + run("Slow down."), run("Mind the wall."), STEP + run("Tie up.")], "2. Tie up."),
    ],
)
def test_docx(text, paragraphs, expected):
    assert expected in text("a.docx", docx(*paragraphs))


def html(body):
    return f"<html><body><main><h1>Locks</h1><p>{OPENING}</p>{body}</main></body></html>"


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        (
            '<button aria-controls="a">May dogs board?</button><div id="a" hidden>On a lead.</div>',
            ["May dogs board?", "On a lead."],
        ),
        ("<div><button>May dogs board?</button><p>On a lead.</p></div>", ["May dogs board?", "On a lead."]),
        (
            '<p>It is <span style="display:none"><math alttext="2.5"><mn>2.5</mn></math></span>'
            '<img alt="2.5" aria-hidden="true"> m.</p>',
            ["It is 2.5 m."],
        ),
        (
            '<table><tr><th>boat</th><th>fits</th></tr><tr><td>barge</td><td><img alt="No"></td></tr></table>',
            ["| barge | No |"],
        ),
        ("<p>It holds 10<sup>7</sup> litres.</p>", ["10^7 litres"]),
    ],
)
def test_html_keeps(text, body, kept):
    assert all(one in text("a.html", html(body)) for one in kept)


@pytest.mark.parametrize(
    "body",
    [
        '<p style="visibility: hidden">Goats ride free.</p>',
        '<p hidden="hidden">Goats ride free.</p>',
        '<div id="comments"><h2>2 replies</h2><p class="comment">Goats ride free.</p></div>',
        '<ol id="breadcrumbs"><li><a href="/">Goats</a></li></ol>',
    ],
)
def test_html_leaves_out(text, body):
    assert text("a.html", html(body)) == OPENING


def test_html_is_read_in_the_encoding_that_it_declares(text):
    page = '<meta charset="windows-1252"><p>The café by the lock takes €4.</p>'
    assert text("a.html", page.encode("cp1252")) == "The café by the lock takes €4."


def test_obsidians_private_comments_and_marks_are_left_out(text):
    note = "See [[Tolls#Boats|the tolls]] before you sail. %%Ask Ida.%% ![[map.png]]\n\nPay at the office. ^pay1\n"
    assert " ".join(text("a.md", note).split()) == "See the tolls before you sail. Pay at the office."


def test_a_sheet_is_a_table_with_its_values_as_they_are_shown(text):
    book = openpyxl.Workbook()
    for row in (["Tolls"], [], ["boat", "rebate"], ["barge", 0.25], ["spy", 1]):
        book.active.append(row)
    book.active["B4"].number_format, book.active.row_dimensions[5].hidden = "0%", True
    hidden = book.create_sheet("Private")
    hidden["A1"], hidden.sheet_state = "Goats ride free.", "hidden"
    book.save(saved := io.BytesIO())
    read = text("a.xlsx", saved.getvalue())
    assert "| boat | rebate |\n| --- | --- |\n| barge | 25% |" in read and "spy" not in read and "Goats" not in read


def test_slides_titles_are_headings_and_a_hidden_slide_is_left_out(units):
    deck, slides = (
        pptx.Presentation(),
        {"Gates": OPENING, "Tolls": "A season pass costs ninety crowns.", "Old": "Goats."},
    )
    for title, body in slides.items():
        slide = deck.slides.add_slide(deck.slide_layouts[1])
        slide.shapes.title.text, slide.placeholders[1].text = title, body
    slide.element.set("show", "0")
    deck.save(saved := io.BytesIO())
    found = [
        (title.rpartition(" > ")[2], content.removeprefix("- ")) for title, content in units("a.pptx", saved.getvalue())
    ]
    assert found == [*slides.items()][:2]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text\ncafé\n".encode("cp1252")),
        ("a.txt", b"caf\xe9"),
        ("a.ipynb", b""),
        ("a.pdf", b"%PDF-1.4"),
        ("a.xlsx", b"x"),
    ],
)
def test_a_file_that_cannot_be_read_does_not_stop_its_folder(prepared, tmp_path, name, content):
    data = prepared({name: content, "good.md": OPENING})
    assert [unit.content for unit in data.units] == [OPENING] and name in str(data.report["provenance"])
    (tmp_path / name).write_bytes(content)
    with pytest.raises(RingError, match=name):
        [*readers.read_documents(tmp_path / name)]


def test_a_scrap_joins_its_neighbour_and_a_page_break_cuts_no_sentence(units):
    page = f"# Locks\n\n## Signals\n\nSounding the horn...\n\n### Once\n\n{OPENING} Sound it once before you enter.\n"
    [(_, content)] = units("a.md", page)
    assert "Sounding the horn..." in content and OPENING in content
    [(_, content)] = units("a.txt", "The keeper opens the\n\n\fupper gate at six.")
    assert " ".join(content.split()) == "The keeper opens the upper gate at six." and "\n\n" not in content
