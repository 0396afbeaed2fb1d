"""A label table in Parquet or Arrow, with each cell as the text that a CSV file would hold."""

from __future__ import annotations

from zarrloader.errors import SourceError, needs_extra
from zarrloader.ingestion.labels.grid import Grid, Line
from zarrloader.ingestion.labels.workbook import cell_text
from zarrloader.sources.tables.formats import ARROW_MAGIC, PARQUET_MAGIC

MAGICS = (PARQUET_MAGIC, ARROW_MAGIC)


def read_grid(data: bytes, origin: str) -> Grid:
    with needs_extra("tables"):
        import pyarrow
        from pyarrow import parquet

    buffer = pyarrow.BufferReader(data)
    try:
        table = (
            parquet.read_table(buffer) if data.startswith(PARQUET_MAGIC) else pyarrow.ipc.open_file(buffer).read_all()
        )
        table.validate(full=True)
    except (pyarrow.ArrowException, OSError) as error:
        raise SourceError(f"{origin} is damaged: {error}. Save it again.") from None
    if nested := [field.name for field in table.schema if pyarrow.types.is_nested(field.type)]:
        raise SourceError(
            f"{origin} has arrays in {nested[0]}, and a label table holds one value in a cell. "
            "Load it with pyarrow, and give that to add_fields."
        )
    header = ["" if name.startswith("__index_level_") else name for name in table.column_names]
    columns = [["" if value is None else cell_text(value) for value in column.to_pylist()] for column in table.columns]
    return Grid(origin, [Line(number, list(cells)) for number, cells in enumerate([header, *zip(*columns)])])
