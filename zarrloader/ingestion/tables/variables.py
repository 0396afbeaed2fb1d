"""The variables of tables: one for each column, and matrices of many."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from zarrloader.arrays import TEXT
from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.guess.wide_tables import FOLDED, is_a_feature, to_fold
from zarrloader.ingestion.guess.words import is_surely_a_label
from zarrloader.ingestion.patterns import FILES_END, split_index
from zarrloader.ingestion.plan.casting import Cast
from zarrloader.ingestion.plan.naming import Namer
from zarrloader.ingestion.recipe import TEXT_TYPES
from zarrloader.ingestion.request import IngestRequest
from zarrloader.ingestion.tables.column_types import ColumnTypes, table_of
from zarrloader.sources.protocol import Data, Role, Skipped, Variable
from zarrloader.sources.tables.columns import Absent, Column, Matrix, Selection
from zarrloader.sources.tables.typed import Typed
from zarrloader.store.store import Store
from zarrloader.text import listing

#: In ``--field``: the columns of numbers that no other field names.
OTHER_NUMBERS = "*"
_PANDAS_INDEX = re.compile(r"__index_level_(\d+)__")
_EXACT = Cast(advice=" exactly, which the matrix's columns share. Give it a field of its own with --field.")
#: With more single columns of numbers than this, a matrix is worth a hint.
_FEW_COLUMNS = 8


def with_variables(
    files: Sequence[SourceFile], request: IngestRequest, base: Store | None
) -> tuple[list[SourceFile], list[str]]:
    families = _families(files)
    filled = [family for family in families if any(table_of(file).rows for file in family)]
    if len(filled) > 1 and not request.recipe.fields and request.sources:
        raise _other_columns(filled)
    shaped: list[SourceFile] = []
    notices = []
    for family in families:
        shaper = _Shaper(family, request, base)
        shaped += map(shaper.shape, family)
        notices += shaper.notices
    return shaped, notices


def _families(files: Sequence[SourceFile]) -> list[list[SourceFile]]:
    """Tables that continue one another. One may lack some columns, as a test set lacks the labels."""
    alike: dict[frozenset[str], list[SourceFile]] = {}
    for file in files:
        alike.setdefault(frozenset(table_of(file).columns), []).append(file)
    families: list[tuple[set[str], list[SourceFile]]] = []
    for names in sorted(alike, key=len, reverse=True):
        for known, members in families:
            if 2 * len(names & known) >= len(names | known) + (not names <= known):
                known |= names
                members += alike[names]
                break
        else:
            families.append((set(names), alike[names]))
    place = {file.source.url: number for number, file in enumerate(files)}
    return [sorted(members, key=lambda file: place[file.source.url]) for _, members in families]


def _other_columns(families: list[list[SourceFile]]) -> SourceError:
    described = "".join(f"\n  {each[0].source.name}: {listing(table_of(each[0]).columns, 6)}" for each in families[:5])
    first, second = (family[0].source.name for family in families[:2])
    return SourceError(
        f"The tables have different columns, so they do not continue one another:{described}\n"
        "Name only those that do, or a glob. If they hold fields of the same rows, pair them, as in "
        f"--field 'x={first}::*' --field 'y={second}::COLUMN'. A table that names the rows of another goes in --labels."
    )


class _Shaper:
    """For one family of tables."""

    def __init__(self, files: Sequence[SourceFile], request: IngestRequest, base: Store | None) -> None:
        self._request, self._base = request, base
        known = {name for file in files for name in table_of(file).columns}
        #: For each field that is asked for, the column or the matrix that it names. Empty for a file's only one.
        self._asked = {field: _variable_in(where, known) for field, where in request.recipe.fields.items()}
        fields = {column: field for field, column in self._asked.items()} or _default_fields(known)
        dtypes = (
            {name: TEXT if each.kind == "category" else each.dtype for name, each in base.fields.items()}
            if base
            else {}
        )
        dtypes |= {name: TEXT for name, wanted in request.recipe.dtypes.items() if wanted in TEXT_TYPES}
        stored = {column: dtypes[field] for column, field in fields.items() if field in dtypes}
        self._types = ColumnTypes(files, [column for column, dtype in stored.items() if dtype == TEXT], stored)
        self._numeric = [name for name in self._types.names if self._types.is_numeric(name)]
        self._matrices = dict(self._find_matrices(files[0].source.url))
        self._has_unknown_names = bool(set(self._asked.values()) - {"", *self._matrices, *self._types.names})
        self._taken = self._find_taken()
        self.notices = [*self._types.notices(self._taken), *self._advice()]

    def _find_matrices(self, url: str) -> Iterator[tuple[str, list[str]]]:
        names, named = self._types.names, set(self._asked.values())
        runs = {text: _run(text, names) for text in named - set(names) if ".." in text}
        for text, run in runs.items():
            if odd := [name for name in run if not self._types.is_numeric(name)]:
                raise SourceError(f"{url}: {text} covers {listing(odd, 4)}, which holds no plain numbers. Narrow it.")
            if run:
                yield text, run
        elsewhere = {*named, *self._types.indexes, *(name for run in runs.values() for name in run)}
        others = [name for name in self._numeric if name not in elsewhere]
        if OTHER_NUMBERS in named and OTHER_NUMBERS not in names and others:
            yield OTHER_NUMBERS, others
        folded = self._as_in_store(others) if self._base and not self._asked else to_fold(others)
        if folded and (not self._asked or (FOLDED not in names and named & {FOLDED, ""})):
            yield FOLDED if FOLDED in folded or FOLDED not in names else OTHER_NUMBERS, folded

    def _as_in_store(self, numeric: list[str]) -> list[str]:
        """Appended tables are folded as the first ones were, however many columns they have."""
        assert self._base is not None
        stored = self._base.fields
        if (
            FOLDED not in stored
            or self._base.features(FOLDED) is None
            or FOLDED in set(self._types.names) - set(numeric)
        ):
            return []
        features, fields = set(self._base.features(FOLDED).tolist()), _default_fields(numeric)  # type: ignore[union-attr]
        return [name for name in numeric if name in features or (fields[name] not in stored and is_a_feature(name))]

    def _find_taken(self) -> set[str]:
        """The columns that are read."""
        named = set(self._asked.values())
        if not named or "" in named or self._has_unknown_names:  # which may be patterns
            return {name for name in self._types.names if not self._types.refusal(name)}
        in_matrices = (name for members in self._matrices.values() for name in members)
        return {name for name in (*named, *in_matrices) if name in self._types.names and not self._types.refusal(name)}

    def _advice(self) -> Iterator[str]:
        if self._base is not None:
            return
        if members := self._matrices.get(OTHER_NUMBERS if self._asked else next(iter(self._matrices), "")):
            which = f"{len(members):,} columns of numbers ({members[0]} to {members[-1]})"
            yield (
                f"'*' stands for {which}." if self._asked else f"{which} become the field {FOLDED}, with feature names."
            )
            if self._asked and (odd := [name for name in members if not is_a_feature(name)]):
                yield f"'*' includes {listing(odd, 4)}. If that is no feature, give it a field of its own."
        elif not self._asked and len(self._numeric) > _FEW_COLUMNS:
            apart = [name for name in self._types.names if not is_a_feature(name) or is_surely_a_label(name)][:3]
            apart += [] if any(map(is_surely_a_label, apart)) else [self._types.names[-1]]
            fields = {FOLDED: OTHER_NUMBERS} | {_default_fields([name])[name]: name for name in apart if name != FOLDED}
            command = self._request.with_recipe(fields=fields).command_to_redo()
            yield f"Each column becomes a field. One matrix loads much faster, as with:\n  {command}"

    def shape(self, file: SourceFile) -> SourceFile:
        table, types = table_of(file), self._types
        selection = Selection(table, {name: types.of(table, name) for name in table.columns if name in self._taken})
        # Only a column that comes by default may be lacking in an append.
        role: Role = "plain" if self._asked else "column"
        variables, skipped, folded = [], [], set()
        for name, members in self._matrices.items():
            matrix = Matrix(selection, members, types.shared_dtype(table, members), _EXACT.apply)
            variables.append(Variable(name, matrix, "main", FOLDED, axis=0, features=tuple(members)))
            folded |= set(members) - set(self._asked.values())
        if self._has_unknown_names:  # so that the error can suggest any column
            folded.clear()
        for name in types.names:
            how = types.of(table, name)
            if isinstance(how, Typed) and how.refusal:
                skipped.append(Skipped(name, how.refusal, nbytes=table.columns.get(name, Typed()).nbytes))
            elif name not in folded:
                data: Data = (
                    Column(selection, name, how)
                    if name in table.columns
                    else Absent((table.rows, *how.shape), how.dtype)
                )
                categories = how.categories if isinstance(how, Typed) else None
                own_role = role if variables or self._asked else "main"
                variables.append(Variable(name, data, own_role, _field_name(name), axis=0, categories=categories))
        return file._replace(contents=replace(file.contents, variables=variables, skipped=skipped))


def _variable_in(where: str, columns: set[str]) -> str:
    """The part of a ``--field`` that names something in a table."""
    if where in columns or where == OTHER_NUMBERS:
        return where
    body, _ = split_index(where)
    files, mark, variable = body.partition(FILES_END)
    if mark:
        return variable.replace("{{", "{").replace("}}", "}")
    names_files = body not in columns and re.search(r"\.(csv|tsv|txt|parquet|pq|arrow|feather|jsonl|ndjson|gz)$", body)
    return "" if names_files else body


def _field_name(column: str) -> str:
    return _PANDAS_INDEX.sub(lambda level: f"index{int(level[1]) or ''}", column)


def _default_fields(columns: Sequence[str] | set[str]) -> Mapping[str, str]:
    """For each column, the field that it most likely makes."""
    return {column: Namer().claim(_field_name(column)) for column in columns}


def _run(text: str, names: list[str]) -> list[str]:
    """``f0..f79``. Empty if it is no such thing."""
    first, _, last = text.partition("..")
    return names[names.index(first) : names.index(last) + 1] if first in names and last in names else []
