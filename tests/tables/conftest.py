from contextlib import closing
from functools import partial

import numpy as np
import pytest

from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.registry import HeaderOptions, read_contents
from zarrloader.storage import open_storage
from zarrloader.tables import delimited, formats, pages
from zarrloader.tables.column_types import ColumnTypes
from zarrloader.tables.table import RequestedTypes, TableOptions


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(pages, "PAGE_BYTES", 300)
    monkeypatch.setattr(delimited, "_QUICK_SURVEY_BYTES", 64)


@pytest.fixture
def read(tmp_path):
    """A table's columns, without a store. What was said about it is then in ``read.said``."""

    def read(content, name="t.csv", texts=(), **options):
        content = content if isinstance(content, bytes) else content.encode()
        (tmp_path / name).write_bytes(content)
        source = Source(open_storage(tmp_path), name, name, len(content), "")
        reader = partial(formats.read_header, TableOptions(**options))
        table = read_contents(source, HeaderOptions(read_table=reader)).table
        types = ColumnTypes({name: table}, RequestedTypes(texts=frozenset(texts)), {})
        types.require_no_stray_words(table.columns)
        read.table, read.said = table, " ".join([*table.notices, *types.notices(table.columns)])
        with closing(OpenSource(source)) as file, file.reporting_damage():
            wanted = {column: types.of(table, column) for column in table.columns}
            blocks = list(table.blocks(file, 0, wanted)) if table.rows else []
        return {each: np.concatenate([block.columns[each] for block in blocks]) for each in wanted if blocks}

    return read
