"""Reads the sheets of an Excel or OpenDocument workbook. Each cell becomes the text that a CSV file would hold."""

from __future__ import annotations

import io
from collections import defaultdict
from typing import Any

from zarrloader.errors import SourceError
from zarrloader.tables.grid import CellGrid, Line, cell_text
from zarrloader.text import EVALUATION_NAMES, TRAINING_NAMES, listing, suggest

#: The first bytes of a zip archive, and of the container that the older .xls format uses.
MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
#: This separates a workbook's path from the name of a sheet, as in ``labels.xlsx::train``.
SHEET_MARK = "::"
_SPLIT = "split"


def read_sheets(data: bytes, origin: str, chosen: str | None) -> dict[str, CellGrid]:
    """Read the chosen sheet, or else all the sheets that are visible and not empty."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(data)) as book:
            sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
            if chosen is not None and chosen not in book.sheet_names:
                raise SourceError(f"{origin} has no sheet {chosen!r}. {suggest(chosen, book.sheet_names)}")
            names = [chosen] if chosen else [each.name for each in sheets if each.visible == SheetVisibleEnum.Visible]
            lines = {name: _lines(book.get_sheet_by_name(name)) for name in names}
    except CalamineError as error:
        raise SourceError(
            f"{origin} cannot be read as a workbook: {error}. Save it again without a password, as .xlsx or CSV."
        ) from None
    return {name: CellGrid(f"{origin}{SHEET_MARK}{name}", lines[name]) for name in names if lines[name]}


def _lines(sheet: Any) -> list[Line]:
    if sheet.start is None:
        return []
    first_row, first_column = sheet.start
    rows = [[cell_text(value) for value in row] for row in sheet.to_python()]
    # Only the top cell of a merged range holds the value that is shown beside each of its rows.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        top, bottom, left = top - first_row, bottom - first_row, left - first_column
        if top >= 0 and 0 <= left < len(rows[0]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return [Line(number, row) for number, row in enumerate(rows, first_row + 1) if any(row)]


def stacked(sheets: dict[str, CellGrid], origin: str) -> list[CellGrid]:
    """Join each set of sheets that have the same header into one table."""
    alike: dict[tuple[str, ...], dict[str, CellGrid]] = defaultdict(dict)
    for name, grid in sheets.items():
        alike[tuple(_header(grid).cells)][name] = grid
    return [_stack(list(header), grids, origin) for header, grids in alike.items() if len(grids) > 1]


def _header(grid: CellGrid) -> Line:
    """Guess a sheet's header: the first of the lines with the most cells, since titles have fewer."""
    return max(grid.lines, key=lambda line: sum(map(bool, line.cells)))


def _stack(header: list[str], sheets: dict[str, CellGrid], origin: str) -> CellGrid:
    """Join sheets below one header. If the sheets are named like splits, their names become the column "split"."""
    named_as_splits = all(name.lower() in TRAINING_NAMES | EVALUATION_NAMES for name in sheets)
    adds_split = named_as_splits and _SPLIT not in header
    lines = [Line(0, [*header, _SPLIT] if adds_split else header)]
    for name, grid in sheets.items():
        below = grid.lines[grid.lines.index(_header(grid)) + 1 :]
        lines += [Line(line.number, [*line.cells, name] if adds_split else line.cells, name) for line in below]
    return CellGrid(f"{origin} (sheets {listing(sheets)})", lines)
