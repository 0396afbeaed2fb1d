"""Reads a table that is held in memory as lines of text cells: a label table, a list of names, or new fields.

Such a table is joined to files or rows, and a successful join is the best sign of how it is meant. So this module
offers every way to cut it into cells, and leaves the choice of a way and of the header to ``ingestion.labels``.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from zarrloader.errors import SourceError
from zarrloader.tables import workbook
from zarrloader.tables.formats import ARROW_MAGIC, PARQUET_MAGIC
from zarrloader.tables.grid import DELIMITERS, SPACES, CellGrid, Line, cell_text, clean, cut_lines, text_lines
from zarrloader.tables.json_labels import json_grid
from zarrloader.tables.text_encoding import encoding_notice, encoding_of, not_text

#: The ways to cut a line in two if paths or labels hold spaces: after a file's extension, after the first word, or
#: before the last word.
_CUTS = (re.compile(r"(.*?\.[A-Za-z]\w*) +(.*)"), re.compile(r"(\S+) +(.*)"), re.compile(r"(.*\S) +(\S+)"))


@dataclass(frozen=True)
class SmallTable:
    """A table in memory that has not been cut into cells for good."""

    #: The table's name, as ``--labels`` takes it.
    origin: str
    #: Delimited text is kept in ``text``. Every other kind of table is kept in ``sheets``.
    text: str = ""
    sheets: tuple[CellGrid, ...] = ()
    #: For each set of sheets with the same header, one table of all their lines.
    stacks: tuple[CellGrid, ...] = ()
    encoding_notice: str | None = None

    def grids(self) -> Iterator[list[CellGrid]]:
        """Yield lists of the ways to cut the table into cells. A later list is tried only if no earlier way fits."""
        if self.sheets:
            yield [*self.stacks, *self.sheets]
        else:
            yield self._delimited
            yield self._spaced

    def titles(self) -> set[str]:
        """Every text that may be the name of a column, in lower case."""
        grids = (grid for grids in self.grids() for grid in grids)
        return {title for grid in grids for column in range(grid.width) for title in grid.titles(column)}

    @cached_property
    def whole_lines(self) -> CellGrid:
        """The text as a single column, as in a list of names."""
        return self._grid([[row] for row in text_lines(self.text)], "")

    @cached_property
    def _delimited(self) -> list[CellGrid]:
        present = [delimiter for delimiter in DELIMITERS if delimiter in self.text]
        return [CellGrid(self.origin, list(cut_lines(self.text, each)), each) for each in present]

    @cached_property
    def _spaced(self) -> list[CellGrid]:
        """The ways to cut at spaces, with the likeliest first.

        A clearly delimited table has none, because the first word of a line might then pass for a sample's name.
        """
        for grid in self._delimited:
            if len({len(line.cells) for line in grid.lines}) == 1 and grid.width > 1:
                return []
        # NumPy's savetxt writes its header as a comment.
        rows = [row.strip().removeprefix("# ").replace("\t", "  ") for row in text_lines(self.text)]
        words = CellGrid(self.origin, list(cut_lines("\n".join(rows), SPACES)), SPACES)
        grids = list(filter(_is_even, (words, self._grid([re.split(" {2,}", row) for row in rows], SPACES))))
        for cut in _CUTS:
            cells = [list(parts.groups()) if (parts := cut.fullmatch(row)) else row.split(" ", 1) for row in rows]
            grids.append(self._grid(cells, SPACES)._replace(cut_once=True))
        return grids

    def _grid(self, rows: list[list[str]], delimiter: str) -> CellGrid:
        lines = (Line(number, list(map(clean, row))) for number, row in enumerate(rows, 1))
        return CellGrid(self.origin, [line for line in lines if any(line.cells)], delimiter)


def _is_even(grid: CellGrid) -> bool:
    """Whether all lines apart from titles have the same number of cells. The header may lack a first cell."""
    widths = [len(line.cells) for line in grid.lines if len(line.cells) > 1]
    return bool(widths) and set(widths[1:]) <= {widths[-1]} and widths[-1] - widths[0] in (0, len(widths) > 2)


def read_small_table(data: bytes, origin: str, encoding: str | None = None, sheet: str | None = None) -> SmallTable:
    """Read the bytes of delimited text, JSON, a workbook, Parquet or Feather. Messages call the table ``origin``."""
    if data.startswith(workbook.MAGICS):
        sheets = workbook.read_sheets(data, origin, sheet)
        named = origin if sheet is None else f"{origin}{workbook.SHEET_MARK}{sheet}"
        return SmallTable(named, sheets=tuple(sheets.values()), stacks=tuple(workbook.stacked(sheets, origin)))
    if sheet is not None:
        raise SourceError(f"{origin} is not a workbook, so it has no sheet {sheet!r}. Give --labels only its path.")
    if data.startswith((PARQUET_MAGIC, ARROW_MAGIC)):
        return SmallTable(origin, sheets=(_columnar_grid(data, origin),))
    used = encoding_of(data, encoding)
    try:
        text = data.decode(used).removeprefix("\ufeff")
    except UnicodeError as error:
        where = f"at byte {getattr(error, 'start', 0):,}"
        raise SourceError(f"{origin} {not_text(used, where)}.") from None
    if "\0" in text[:2]:
        raise SourceError(f"{origin} {not_text(used, 'in its first line')}.")
    if not text.strip():
        raise SourceError(f"{origin} is empty. Check its path.")
    notice = encoding_notice(origin, text, used, encoding)
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        return SmallTable(origin, sheets=(json_grid(text, origin),), encoding_notice=notice)
    return SmallTable(origin, text, encoding_notice=notice)


def _columnar_grid(data: bytes, origin: str) -> CellGrid:
    import pyarrow
    from pyarrow import parquet

    buffer = pyarrow.BufferReader(data)
    try:
        is_parquet = data.startswith(PARQUET_MAGIC)
        table = parquet.read_table(buffer) if is_parquet else pyarrow.ipc.open_file(buffer).read_all()
        table.validate(full=True)
    except (pyarrow.ArrowException, OSError) as error:
        raise SourceError(f"{origin} is damaged: {error}. Save it again.") from None
    if nested := [field.name for field in table.schema if pyarrow.types.is_nested(field.type)]:
        raise SourceError(
            f"{origin} has arrays in {nested[0]}, and a label table holds one value in a cell. "
            "Load it with pyarrow, and give that to add_fields."
        )
    header = ["" if name.startswith("__index_level_") else name for name in table.column_names]
    columns = [list(map(cell_text, column.to_pylist())) for column in table.columns]
    return CellGrid(origin, [Line(number, list(cells)) for number, cells in enumerate([header, *zip(*columns)])])
