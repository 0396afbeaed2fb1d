"""Applies ``--missing`` to values that have a type already: those of Parquet, Arrow and JSON Lines, and stored ones."""

from __future__ import annotations

from collections.abc import Collection, Generator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, Array
from zarrloader.sources.file import OpenSource
from zarrloader.tables.cells import numbers_among
from zarrloader.tables.table import TableFile, TableRows


def is_named_missing(values: Array, missing: Collection[str]) -> Array:
    """Return a mask of the texts or numbers that are among ``missing``."""
    if values.dtype == TEXT:
        return np.array([text is not None and text.strip() in missing for text in values.tolist()], bool)
    with np.errstate(over="ignore"):  # -999.9 is another number in float32 than in float64
        numbers = np.array(numbers_among(missing), values.dtype if values.dtype.kind == "f" else float)
    return np.isin(values, numbers[np.isfinite(numbers)])


class WithMissingValues(TableFile):
    """A fully surveyed table of Arrow values, in which single texts and numbers that ``missing`` names are missing."""

    def __init__(self, table: TableFile, file: OpenSource, missing: Collection[str]) -> None:
        self._table, self._missing = table, missing
        self.rows, self.columns = table.rows, dict(table.columns)
        self.indexes, self.notices = table.indexes, table.notices
        single = {name: each for name, each in table.columns.items() if not (each.shape or each.refusal)}
        searched = {name: each for name, each in single.items() if each.dtype.kind in "Oiuf"}
        blocks = table.blocks(file, 0, searched) if searched and table.rows else ()
        columns = (column for block in blocks for column in block.columns.items())
        self._affected = {name for name, values in columns if is_named_missing(values, missing).any()}
        for name in self._affected:
            categories = searched[name].categories
            kept = categories and tuple(text for text in categories if text.strip() not in missing)
            self.columns[name] = replace(searched[name], has_gaps=True, categories=kept)

    def nearest_start(self, row: int) -> int:
        return self._table.nearest_start(row)

    def blocks(self, file: OpenSource, row: int, wanted: Mapping[str, Any]) -> Generator[TableRows, None, None]:
        for block in self._table.blocks(file, row, wanted):
            columns = dict(block.columns)
            for name in self._affected & columns.keys():
                columns[name] = values = columns[name].copy()
                values[is_named_missing(values, self._missing)] = None
            yield block._replace(columns=columns)
