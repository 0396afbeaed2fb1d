"""Makes the variables of surveyed tables: one for each column, and one for each matrix of columns.

``ingestion.tables`` calls this once all headers are read. From then on, a table is like any other file with variables.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import reduce

import numpy as np

from zarrloader.arrays import TEXT, Array
from zarrloader.casting import Cast
from zarrloader.errors import SourceError
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.protocol import Contents, Data, Role, Skipped, Variable
from zarrloader.sources.whole_files import SAMPLE_RATE, SampleRates
from zarrloader.store.store import Store
from zarrloader.tables.arrow_columns import ArrowSurvey, arrow_errors_as_value_errors
from zarrloader.tables.codes import ColumnCodes, assign_codes
from zarrloader.tables.column_types import ColumnTypes
from zarrloader.tables.columns import ColumnData, Constant, EmptyRows, MatrixData, WantedColumns
from zarrloader.tables.features import MATRIX_FIELD, ONLY_VARIABLE, default_field_name
from zarrloader.tables.matrices import MatrixColumns
from zarrloader.tables.parsing import parse_partitions
from zarrloader.tables.table import RecordedChoices, RequestedTypes, TableFile
from zarrloader.text import listing

#: Before a column's name, this is the key under which the store records its codes.
CODES_OF = "codes of "
_EXACT = Cast(advice=" exactly, which the matrix's columns share. Give it a field of its own with --field.")


class TableVariables:
    """The variables of a group of tables that hold rows of the same fields.

    ``partitions`` has, for each key of ``key=value`` folders, the value for each file. ``base`` is the store that is
    appended to, if any, and ``earlier`` is what that store has recorded.

    Attributes
    ----------
    taken : set of str
        The columns that are read.
    remembered : dict
        The choices for the store to record: those in ``earlier``, and those made for these tables.
    """

    def __init__(
        self,
        files: Sequence[tuple[Source, Contents]],
        requested: RequestedTypes,
        partitions: Mapping[str, list[str]],
        base: Store | None,
        earlier: RecordedChoices,
    ) -> None:
        self._files, self._requested = files, requested
        self._tables = {source.name: contents.table for source, contents in files if contents.table}
        columns, named = {name for table in self._tables.values() for name in table.columns}, requested.named
        self.types = types = ColumnTypes(self._tables, requested, earlier)
        self.matrices = MatrixColumns(self._tables, types, requested, base, earlier)
        self._partitions = {
            key: parse_partitions(cells, TEXT if key in requested.texts else None)
            for key, cells in partitions.items()
            if key in named - columns
        }
        in_matrices = dict.fromkeys(name for members in self.matrices.columns.values() for name in members)
        # An unknown name may be a pattern, or a typing mistake. Either needs every column to be a variable.
        has_unknown_names = bool(named - {ONLY_VARIABLE, *self.matrices.columns, *self._partitions, *columns})
        self._only_in_matrices = set() if has_unknown_names else in_matrices.keys() - named
        self.taken = (
            columns if has_unknown_names or not named or ONLY_VARIABLE in named else columns & {*named, *in_matrices}
        )
        for name in in_matrices:
            self._require_one_kind(name)
        self._codes = {name: self._codes_of(name, earlier) for name in in_matrices if types.scalar_dtype(name) == TEXT}
        codes = {CODES_OF + name: " ".join(each.digests) for name, each in self._codes.items()}
        self.remembered = types.formats | self.matrices.remembered | earlier | codes
        self.notices = list(types.notices(self.taken))
        if base is None:
            self.notices += self.matrices.notices()
            for name, each in self._codes.items():
                meanings = (f"{code} for {text[:40]!r}" for text, code in each.of_text.items())
                self.notices.append(f"{name} becomes codes: {listing(meanings, 6)}.")

    def _require_one_kind(self, name: str) -> None:
        """Stop if a matrix's column would be codes in one table and numbers in another."""
        filled = {url: table for url, table in self._tables.items() if table.rows and name in table.columns}
        with_text = {self.types.of(table, name).dtype == TEXT: url for url, table in filled.items()}
        if len(with_text) > 1:
            raise SourceError(
                f"{name} holds text in {with_text[True]}{self.types.example_of_text(name)}, and numbers in "
                f"{with_text[False]}. Save it with one type in both, or name its missing values with --missing."
            )

    def _codes_of(self, name: str, earlier: RecordedChoices) -> ColumnCodes:
        """Assign a text column's codes.

        This takes a pass over the column, as they must be known before any row is written.
        """

        def blocks() -> Iterator[Array]:
            for (source, _), table in zip(self._files, self._tables.values()):
                if table.rows and name not in table.columns:
                    yield np.full(1, None, TEXT)
                elif table.rows:
                    with closing(OpenSource(source)) as file, file.reporting_damage(), arrow_errors_as_value_errors():
                        for block in table.blocks(file, 0, {name: self.types.of(table, name)}):
                            yield block.columns[name]

        kinds = (table.columns.get(name) for table in self._tables.values())
        declared = [text for kind in kinds if isinstance(kind, ArrowSurvey) for text in kind.categories or ()]
        return assign_codes(name, blocks(), declared, earlier.get(CODES_OF + name, "").split())

    def contents(self) -> Iterator[Contents]:
        """Yield the contents of each file, with their variables filled in."""
        for number, ((_, contents), table) in enumerate(zip(self._files, self._tables.values())):
            found = list(self._variables(table, number))
            variables = [each for each in found if isinstance(each, Variable)]
            if variables and not self._requested.named:  # so that the fields keep the columns' order
                variables[0] = replace(variables[0], role="main")
            yield replace(contents, variables=variables, skipped=[each for each in found if isinstance(each, Skipped)])

    def _variables(self, table: TableFile, number: int) -> Iterator[Variable | Skipped]:
        types, codes = self.types, self._codes
        read = [name for name in table.columns if name in self.taken and not types.refusal(name)]
        wanted = WantedColumns(table, {name: types.of(table, name) for name in read})
        for name, members in self.matrices.columns.items():
            dtype = reduce(np.promote_types, {(codes.get(each) or types.of(table, each)).dtype for each in members})
            matrix = MatrixData(wanted, members, dtype, _EXACT.apply, codes)
            # Version 0.1.0 stored a matrix of one column as a scalar, which has no feature names.
            features = None if len(members) == 1 and name in self._requested.scalars else tuple(members)
            yield Variable(name, matrix, "main", MATRIX_FIELD, axis=0, features=features)
        for name in types.names:
            if refusal := types.refusal(name):
                yield Skipped(name, refusal, nbytes=table.columns.get(name, ArrowSurvey()).nbytes)
            elif name not in self._only_in_matrices:
                yield (column := self._column(wanted, name))
                if column.data.elements and column.data.elements.content == "audio":
                    yield self._sample_rates(column)
        for key, values in self._partitions.items():
            yield Variable(key, Constant(table.rows, values[number : number + 1]), field=key, axis=0)

    def _column(self, wanted: WantedColumns, name: str) -> Variable:
        table, how = wanted.table, self.types.of(wanted.table, name)
        data: Data
        if name in table.columns:
            data = ColumnData(wanted, name, how)
        elif isinstance(how, ArrowSurvey) and how.elements:
            data = EmptyRows(table.rows, how.dtype, how.elements)
        else:
            # A table without rows makes no column float.
            data = Constant(table.rows, np.full((1, *how.shape), None if table.rows else 0, how.dtype))
        categories = how.categories if isinstance(how, ArrowSurvey) else None
        return Variable(name, data, self._role(name), default_field_name(name), axis=0, categories=categories)

    def _sample_rates(self, sounds: Variable) -> Variable:
        field = f"{sounds.field}_{SAMPLE_RATE}" if SAMPLE_RATE in self.types.names else SAMPLE_RATE
        role: Role = "column" if sounds.name in self.taken else "hidden"
        return Variable(f"{sounds.name}.{SAMPLE_RATE}", SampleRates(sounds.data), role, field, axis=0)

    def _role(self, name: str) -> Role:
        if not self._requested.named:
            return "column"  # with this role, an appended table may lack the column
        return "hidden" if name in self.types.indexes else "plain"
