"""The variables of tables: one for each column, and matrices of many."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from zarrloader.casting import Cast
from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.guess.table_names import partitions_of
from zarrloader.ingestion.guess.wide_tables import FOLDED
from zarrloader.ingestion.request import IngestRequest
from zarrloader.ingestion.tables import matrices
from zarrloader.ingestion.tables.families import table_of
from zarrloader.ingestion.tables.requested import ONLY_VARIABLE, requested_types, wanted_name
from zarrloader.sources.protocol import Data, Role, Skipped, Variable
from zarrloader.sources.whole_files import SAMPLE_RATE, SampleRates
from zarrloader.store.store import Store
from zarrloader.tables.column_types import ColumnTypes, NumberAndDateFormats
from zarrloader.tables.columns import Column, Constant, EmptyRows, Matrix, Selection
from zarrloader.tables.parsing import as_text, parse_partitions
from zarrloader.tables.table import Table
from zarrloader.tables.typed import Typed

_EXACT = Cast(advice=" exactly, which the matrix's columns share. Give it a field of its own with --field.")


class Shaper:
    """For one family of tables."""

    def __init__(
        self, files: Sequence[SourceFile], request: IngestRequest, base: Store | None, formats: NumberAndDateFormats
    ) -> None:
        self._files = files
        columns = {name for file in files for name in table_of(file).columns}
        self._requested = requested = requested_types(request.recipe, columns, base)
        self._types = types = ColumnTypes({file.source.name: table_of(file) for file in files}, requested, formats)
        if base is not None:
            matrices.require_stored_features(types, requested, base)
        self._matrices = matrices.find_matrices(types, requested, base)
        self._partitions = {
            key: as_text(cells) if key in requested.texts else parse_partitions(cells)
            for key, cells in partitions_of(files, base).items()
            if key in requested.named - columns
        }
        in_matrices = {name for members in self._matrices.values() for name in members}
        # What is unknown may be a pattern, or a mistake for which any column may be the suggestion.
        is_vague = bool(requested.named - {ONLY_VARIABLE, *self._matrices, *self._partitions, *columns})
        self._folded = set() if is_vague else in_matrices - requested.named
        takes_all = is_vague or not requested.named or ONLY_VARIABLE in requested.named
        self._taken = columns if takes_all else columns & (requested.named | in_matrices)
        self.formats = types.formats
        self.notices = list(types.notices(self._taken))
        if base is None:
            self.notices += matrices.describe(self._matrices, types, requested, request)

    def shaped(self) -> Iterator[SourceFile]:
        for number, file in enumerate(self._files):
            found = list(self._variables(table_of(file), number))
            variables = [each for each in found if isinstance(each, Variable)]
            if variables and not self._requested.named:  # so that the fields keep the columns' order
                variables[0] = replace(variables[0], role="main")
            skipped = [each for each in found if isinstance(each, Skipped)]
            yield file._replace(contents=replace(file.contents, variables=variables, skipped=skipped))

    def _variables(self, table: Table, number: int) -> Iterator[Variable | Skipped]:
        types = self._types
        read = [name for name in table.columns if name in self._taken and not types.refusal(name)]
        selection = Selection(table, {name: types.of(table, name) for name in read})
        for name, members in self._matrices.items():
            matrix = Matrix(selection, members, types.shared_dtype(table, members), _EXACT.apply)
            yield Variable(name, matrix, "main", FOLDED, axis=0, features=tuple(members))
        for name in types.names:
            if refusal := types.refusal(name):
                yield Skipped(name, refusal, nbytes=table.columns.get(name, Typed()).nbytes)
            elif name not in self._folded:
                yield (column := self._column(selection, name))
                if column.data.elements and column.data.elements.content == "audio":
                    yield self._sample_rates(column)
        for key, values in self._partitions.items():
            yield Variable(key, Constant(table.rows, values[number : number + 1]), field=key, axis=0)

    def _column(self, selection: Selection, name: str) -> Variable:
        table, how = selection.table, self._types.of(selection.table, name)
        data: Data
        if name in table.columns:
            data = Column(selection, name, how)
        elif isinstance(how, Typed) and how.elements:
            data = EmptyRows(table.rows, how.dtype, how.elements)
        else:
            # A table without rows makes no column float.
            data = Constant(table.rows, np.full((1, *how.shape), None if table.rows else 0, how.dtype))
        categories = how.categories if isinstance(how, Typed) else None
        return Variable(name, data, self._role(name), wanted_name(name), axis=0, categories=categories)

    def _sample_rates(self, sounds: Variable) -> Variable:
        field = f"{sounds.field}_{SAMPLE_RATE}" if SAMPLE_RATE in self._types.names else SAMPLE_RATE
        role: Role = "column" if sounds.name in self._taken else "hidden"
        return Variable(f"{sounds.name}.{SAMPLE_RATE}", SampleRates(sounds.data), role, field, axis=0)

    def _role(self, name: str) -> Role:
        if not self._requested.named:
            return "column"  # which appended tables may lack
        return "hidden" if name in self._types.indexes else "plain"
