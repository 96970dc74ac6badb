"""Excel's workbooks: each sheet that is shown, as tables, with its numbers as they are formatted."""

import datetime
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

import openpyxl

from ring_jax.console import warn
from ring_jax.corpus.readers.files import File
from ring_jax.corpus.readers.pages import office
from ring_jax.corpus.readers.pages.page import Page
from ring_jax.corpus.text import blocks
from ring_jax.corpus.text.blocks import Block, Place

Rows = dict[int, list[str]]
"""By their numbers. Empty ones are left out."""
_DIGITS = re.compile(r"[#0][#0,]*(?:\.([0#]+))?")
_NOT_SHOWN = re.compile(r'\[(?!\$)[^\]]*\]|\[\$|-[0-9A-Fa-f]+\]|[_*].|["\\\]]')


def read(file: File) -> Page:
    found, each = list[Block](), sheets(file)
    for name, rows in each.items():
        if len(each) > 1 or not re.fullmatch(r"Sheet\d*", name):
            found.append(Block("heading", name, depth=2))
        found += _blocks(rows)
    return Page(found)


def sheets(file: File) -> dict[str, Rows]:
    with office.opened(file, "Excel") as stream, warnings.catch_warnings(action="ignore"):
        values, formulas = (openpyxl.load_workbook(stream, data_only=x, keep_links=False) for x in (True, False))
        shown = [sheet for sheet in values.worksheets if sheet.sheet_state == "visible"]
        cells = ((sheet, cell) for sheet in shown for cell in formulas[sheet.title]._cells.values())
        if lost := sum(
            cell.data_type == "f" and sheet[cell.coordinate].data_type == "n" and sheet[cell.coordinate].value is None
            for sheet, cell in cells
        ):
            warn(f"{file}: {lost:,} formulas have no saved value, and are left out. Open it in Excel and save it.")
        return {sheet.title: rows for sheet in shown if (rows := _rows(sheet))}


def _rows(sheet: Any) -> Rows:
    """From the cells that exist: a sheet may claim a million rows. A cell that spans rows stands in each."""
    hidden = {n for one in sheet.column_dimensions.values() if one.hidden for n in range(one.min, one.max + 1)}
    texts = {place: text for place, cell in sheet._cells.items() if (text := _shown(cell))}
    filled = sorted({row for row, _ in texts if not (row in sheet.row_dimensions and sheet.row_dimensions[row].hidden)})
    for span in sheet.merged_cells.ranges:
        if first := texts.get((span.min_row, span.min_col)):
            texts |= {(row, span.min_col): first for row in filled if span.min_row <= row <= span.max_row}
    columns = sorted({column for _, column in texts} - hidden)
    rows = {row: [texts.get((row, column), "") for column in columns] for row in filled}
    return {row: cells for row, cells in rows.items() if any(cells)}


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(":00").removesuffix(" 00:00")
    if isinstance(value, datetime.time):
        return value.isoformat("minutes" if not value.second else "seconds")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value).strip()
    form = _NOT_SHOWN.sub("", cell.number_format.split(";")[0])
    if (
        not (digits := _DIGITS.search(form))
        or _DIGITS.search(form, digits.end())
        or "?" in form
        or ",." in f"{digits[0]}."
    ):
        return f"{value:.15g}"
    places, whole = len(digits[1] or ""), digits[0].partition(".")[0]
    number = f"{abs(value) * (100 if '%' in form else 1):{',' if ',' in whole else ''}.{places}f}"
    padded = number.zfill(whole.count("0") + (places + 1 if places else 0))
    return f"{'-' if value < 0 else ''}{form[: digits.start()]}{padded}{form[digits.end() :]}".strip()


def _blocks(rows: Rows) -> Iterator[Block]:
    """A row with one cell is a title or a note, unless it stands among a table's rows."""
    numbers, tables = [*rows], list[list[int]]()
    for before, number in itertools.pairwise([0, *numbers]):
        is_lone, follows = sum(map(bool, rows[number])) == 1, number == before + 1
        in_table = tables and sum(map(bool, rows[tables[-1][0]])) > 1
        # After an empty row, one with no number may head a table of its own, if those above it had numbers.
        is_header = not follows and in_table and _has_number(rows[before]) and not _has_number(rows[number])
        if in_table and (follows or not is_lone) and not is_header:
            tables[-1].append(number)
        else:
            tables.append([number])
    for own in tables:
        used = [any(column) for column in zip(*map(rows.__getitem__, own), strict=True)]
        cells, places = [[*itertools.compress(rows[n], used)] for n in own], [Place(0, n, n) for n in own]
        text = "; ".join(cells[0])
        yield blocks.table(cells, places) if len(own) > 1 else Block("prose", text, places)


def _has_number(cells: list[str]) -> bool:
    return any(character.isdigit() for cell in cells for character in cell)
