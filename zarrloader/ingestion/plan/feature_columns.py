"""Reads the columns that describe a field's features, such as AnnData's ``var``, and merges those of all the files.

The result is in the order of the stored features. ``describing`` calls ``read_feature_columns``.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from zarrloader.arrays import Array
from zarrloader.casting import common_dtype
from zarrloader.errors import UnreadSource
from zarrloader.ingestion.plan.segments import FieldExtract
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.protocol import Variable
from zarrloader.sources.views import ABSENT, WithAbsentColumns
from zarrloader.storage.parallel import parallel_map
from zarrloader.text import listing

#: A field's name, its variable in one file, and the part of that variable which the field takes.
MatrixInFile = tuple[str, Variable, FieldExtract]


class _MergedColumn:
    """One column over all the files. It takes each feature's value from the files that have the feature."""

    def __init__(self, like: Array, width: int) -> None:
        self._values, self._is_known = np.zeros(width, like.dtype), np.zeros(width, bool)
        #: False once two files have given different values for a feature.
        self.is_agreed = True

    def add(self, places: Array, values: Array) -> None:
        dtype = common_dtype(self._values.dtype, values.dtype)
        if dtype is None:
            self.is_agreed = False
            return
        self._values = self._values.astype(dtype, copy=False)
        old = self._values[places]
        is_equal = (old == values) | ((old != old) & (values != values))
        self.is_agreed &= bool(is_equal[self._is_known[places]].all())
        self._values[places], self._is_known[places] = values, True

    def values(self) -> Array:
        """Return the column, with a missing value for each feature that no file describes."""
        if self._is_known.all():
            return self._values
        values = self._values.astype(np.float64 if self._values.dtype.kind in "biu" else self._values.dtype)
        values[~self._is_known] = None
        return values


def read_feature_columns(
    files: Sequence[tuple[Source, list[MatrixInFile]]],
) -> tuple[dict[str, dict[str, Array]], list[str]]:
    """Return each field's columns on which all the files agree, and notices about the other columns."""
    found: dict[str, dict[str, _MergedColumn]] = {}
    notices = []
    threads = files[0][0].storage.threads if files else 1
    for (_, matrices), tables in zip(files, parallel_map(_read, files, threads, threads)):
        if isinstance(tables, UnreadSource):
            notices.append(f"The columns that describe the features of {tables.url} are left out: {tables.cause}.")
            continue
        for (field, variable, extract), table in zip(matrices, tables):
            origins, columns = _origins(variable, extract), found.setdefault(field, {})
            places = np.flatnonzero(origins != ABSENT)
            for name, values in table.items():
                if name not in columns:
                    columns[name] = _MergedColumn(values, len(origins))
                columns[name].add(places, values[origins[places]])
    if differing := [name for own in found.values() for name, column in own.items() if not column.is_agreed]:
        names = listing(dict.fromkeys(differing), 6)
        notices.append(f"These columns that describe features differ between files, and are not stored: {names}.")
    agreed = {field: {name: c.values() for name, c in own.items() if c.is_agreed} for field, own in found.items()}
    return agreed, notices[-3:]


def _read(file: tuple[Source, list[MatrixInFile]]) -> list[dict[str, Array]] | UnreadSource:
    source, matrices = file
    try:
        with closing(OpenSource(source)) as opened, opened.reporting_damage():
            return [each.feature_columns(opened) if each.feature_columns else {} for _, each, _ in matrices]
    except UnreadSource as error:
        return error


def _origins(variable: Variable, extract: FieldExtract) -> Array:
    """Return each stored feature's position in the file, or ``ABSENT`` if the file lacks it."""
    if isinstance(extract.data, WithAbsentColumns):
        return np.array(extract.data.columns)
    assert variable.axis is not None
    places = np.arange(variable.data.shape[1 - variable.axis])
    return places[extract.pick[0]] if extract.pick else places
