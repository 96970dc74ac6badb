import pytest

from ring_jax.corpus import readers
from ring_jax.errors import RingError

SCAN = "q 500 0 0 700 50 50 cm BI /W 1 /H 1 /BPC 8 /CS /G /F /AHx ID 80> EI Q"


def line(y, text, size=10, x=72, font="Helvetica"):
    return f"BT /{font} {size} Tf {x} {y} Td ({text}) Tj ET\n"


def pdf(*pages, more=""):
    fonts = " ".join(
        f"/{name} << /Type /Font /Subtype /Type1 /BaseFont /{name} >>" for name in ("Helvetica", "Courier")
    )
    kids = " ".join(f"{3 + 2 * number} 0 R" for number in range(len(pages)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R /AcroForm << /Fields [] >> >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
    ]
    for stream in map("\n".join, pages):
        page = f"/Parent 2 0 R /MediaBox [0 0 612 792] /Resources << /Font << {fonts} >> >> {more}"
        objects.append(f"<< /Type /Page {page} /Contents {len(objects) + 2} 0 R >>")
        objects.append(f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream")
    text, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(text):010d} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    size = len(objects) + 1
    return (
        f"{text}xref\n0 {size}\n{table}trailer\n<< /Size {size} /Root 1 0 R >>\nstartxref\n{len(text)}\n%%EOF".encode()
    )


def framed(number, *lines):
    return [line(760, "Canal Trust, for staff only"), *lines, line(40, f"Lock manual - {number + 6}")]


def row(y, *cells):
    return "\n".join(line(y, cell, x=72 + 120 * column) for column, cell in enumerate(cells))


def test_furniture_and_page_breaks_cut_no_sentence(prepared):
    first = framed(
        1,
        line(700, "Lock manual", 20),
        line(660, "The upper gate is opened by the keep-"),
        line(648, "er at six, and the lower gate is opened"),
    )
    second = framed(
        2,
        line(700, "at seven."),
        line(660, "Ports", 14),
        *(row(630, "gate", "port"), row(618, "North", "81"), row(606, "South", "82")),
        line(560, "Use", 14),
        line(530, "Run this:"),
        *(line(510, "lock open", font="Courier"), line(498, "--now", x=84, font="Courier")),
    )
    third = framed(3, line(700, "Care", 14), line(670, "Do this:"), line(658, "- Oil it."), line(646, "- Dry it."))
    data = prepared({"a.pdf": pdf(first, second, third)})
    assert [(unit.title, unit.content, data.catalog.location(unit).page) for unit in data.units] == [
        ("Lock manual", "The upper gate is opened by the keeper at six, and the lower gate is opened at seven.", 1),
        ("Lock manual > Ports", "| gate | port |\n| --- | --- |\n| North | 81 |\n| South | 82 |", 2),
        ("Lock manual > Use", "Run this:\n\n```\nlock open\n  --now\n```", 2),
        ("Lock manual > Care", "Do this:\n- Oil it.\n- Dry it.", 3),
    ]


def test_a_table_keeps_its_wrapped_cells_and_goes_on_over_a_page(prepared):
    wrapped = [row(688, "North"), line(688, "It opens.", x=192), line(676, "It shuts.", x=192), line(688, "81", x=312)]
    first = [row(700, "gate", "note", "port"), *wrapped, row(664, "South", "Old.", "82")]
    second = [row(700, "gate", "note", "port"), row(688, "West", "New.", "83"), line(670, "That is all.")]
    [unit] = prepared({"a.pdf": pdf(first, second)}).units
    rows = ["| North | It opens. It shuts. | 81 |", "| South | Old. | 82 |", "| West | New. | 83 |"]
    assert unit.content.split("\n") == ["| gate | note | port |", "| --- | --- | --- |", *rows, "", "That is all."]


def test_pages_that_are_alike_keep_their_text(prepared):
    texts = [(f"Lock {number} is deep.", f"It was built in {1800 + number}.") for number in range(1, 5)]
    data = prepared({"a.pdf": pdf(*([line(700, one), line(670, other)] for one, other in texts))})
    assert " ".join(" ".join(unit.content for unit in data.units).split()) == " ".join(map(" ".join, texts))


def test_a_scan_gets_a_message(prepared, tmp_path, capsys):
    (tmp_path / "scan.pdf").write_bytes(pdf([SCAN], [SCAN, line(40, "2")]))
    with pytest.raises(RingError, match=r"scan\.pdf .*scanned.*OCR"):
        list(readers.read_documents(tmp_path / "scan.pdf"))
    data = prepared({"scan.pdf": pdf([SCAN]), "part.pdf": pdf([line(700, "It is typed.")], [SCAN])})
    assert "as if scanned (1): scan.pdf. Run OCR" in data.summary()
    assert "part.pdf: some pages are pictures with little or no text (2)" in capsys.readouterr().err


def test_a_header_that_opens_every_page_of_a_table_is_no_running_head(prepared):
    pages = [[row(740, "gate", "port"), row(716, f"{name} A", "81"), row(692, f"{name} B", "82")] for name in "NS"]
    [unit] = prepared({"a.pdf": pdf(*pages)}).units
    rows = ["| N A | 81 |", "| N B | 82 |", "| S A | 81 |", "| S B | 82 |"]
    assert unit.content.split("\n") == ["| gate | port |", "| --- | --- |", *rows]


def test_slides_keep_their_titles_though_most_have_the_same(prepared):
    slides = [("Gates", "They open at six."), ("Gates", "They shut at ten."), ("Weirs", "They never shut.")]
    data = prepared({"a.pdf": pdf(*([line(740, title, 20), line(690, text)] for title, text in slides))})
    assert [(unit.title, unit.content) for unit in data.units] == [(f"a > {title}", text) for title, text in slides]


@pytest.mark.parametrize(("numbers", "is_kept"), [((1, 2), False), ((101, 102), True)])
def test_dots_make_a_table_of_contents_only_if_they_lead_to_its_pages(prepared, numbers, is_kept):
    dotted = [line(700 - 12 * at, f"Gate {'NS'[at]} ........ {number}") for at, number in enumerate(numbers)]
    text = "\n".join(unit.content for unit in prepared({"a.pdf": pdf(dotted, [line(600, "Ring.")])}).units)
    assert [f"... {number}\n" in text for number in numbers] == [is_kept] * 2


def text_of(units, *pages, **options):
    return " ".join(content for _, content in units("a.pdf", pdf(*pages, **options)))


GATES = ["The upper gate opens at six.", "The lower gate opens at seven.", "Both close at dusk."]


def paragraph(y=700):
    return [line(y - 12 * number, text) for number, text in enumerate(GATES)]


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_page_that_is_shown_turned_reads_the_same(units, degrees):
    assert text_of(units, paragraph(), more=f"/Rotate {degrees}") == " ".join(GATES)


def test_what_is_raised_stays_apart_from_its_number(units):
    def raised(y, before, mark, after):
        small = f"/Helvetica 6 Tf 4 Ts ({mark}) Tj /Helvetica 10 Tf 0 Ts"
        return f"BT /Helvetica 10 Tf 72 {y} Td ({before}) Tj {small} ({after}) Tj ET"

    text = text_of(
        units, [raised(700, "The basin holds 10", "7", " litres."), raised(688, "A pass is $35", "1", " a year.")]
    )
    assert "10^7 litres" in text and "$35" in text and "351" not in text


def test_a_line_near_the_foot_of_like_pages_is_kept_if_its_value_differs(units):
    pages = [
        [*paragraph(), line(600, f"Lock {name} is deep."), line(60, f"Toll: {toll} crowns")]
        for name, toll in zip("ABCD", (4, 4, 9, 4), strict=True)
    ]
    assert "Toll: 9 crowns" in text_of(units, *pages)


def test_a_watermark_and_the_numbers_of_lines_are_left_out(units):
    prose = [f"and the keeper of lock {name} rests. Then he walks along the" for name in "ABCDEFGH"]
    numbered = [line(700 - 14 * n, f"{n + 1}", x=40) + line(700 - 14 * n, text) for n, text in enumerate(prose)]
    stamp = "BT /Helvetica 60 Tf 0.7 0.7 -0.7 0.7 150 300 Tm (DRAFT) Tj ET"
    assert text_of(units, [*numbered[:4], stamp, *numbered[4:]]) == " ".join(prose)


def test_columns_and_headings_are_read_where_they_stand_and_not_as_they_were_drawn(units):
    left, right = (
        [f"the {side} bank has a path to post {n}. It turns there and" for n in "abcdef"] for side in ("north", "south")
    )
    rows = [
        line(700 - 12 * n, a, x=50) + line(700 - 12 * n, b, x=320)
        for n, (a, b) in enumerate(zip(left, right, strict=True))
    ]
    assert text_of(units, rows) == " ".join([*left, *right])
    second = line(570, "A season pass costs ninety crowns at the office.")
    found = units("a.pdf", pdf([*paragraph(), second, line(730, "Gates", 16), line(600, "Tolls", 16)]))
    assert [title.rpartition(" > ")[2] for title, _ in found] == ["Gates", "Tolls"]


def test_a_forms_values_stand_beside_their_labels(units):
    field = "<< /Type /Annot /Subtype /Widget /FT /Tx /T (boat) /V (Marigold) /Rect [160 595 300 610] /F 4 >>"
    assert "Name of the boat: Marigold" in text_of(
        units, [*paragraph(), line(600, "Name of the boat:")], more=f"/Annots [{field}]"
    )


def test_a_scan_with_a_stamp_of_text_is_reported(units, capsys):
    text_of(units, paragraph(), [SCAN, line(30, "Received on 4 May")])
    assert "OCR" in capsys.readouterr().err
