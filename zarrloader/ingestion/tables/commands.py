"""Makes the errors, with commands to paste, for tables that are ambiguous or that have different columns."""

from __future__ import annotations

import re
from dataclasses import replace

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.patterns import SPLIT_WORD, escape
from zarrloader.ingestion.plan.naming import FieldNamer
from zarrloader.ingestion.request import IngestRequest
from zarrloader.ingestion.tables.requested import default_field, variable_in
from zarrloader.tables.features import MATRIX_FIELD, is_an_id
from zarrloader.tables.grouping import is_a_submission
from zarrloader.tables.table import TableFile, UnclearTable
from zarrloader.text import listing

_MOST_FAMILIES_SHOWN, _MOST_FILES_NAMED, _MOST_FIELDS_PAIRED = 5, 8, 16


def with_commands(error: UnclearTable, request: IngestRequest, are_columns_of_data: bool = False) -> SourceError:
    """Turn the ways that an ``UnclearTable`` offers into commands for this request.

    With ``are_columns_of_data``, a column is also added to any ``--field`` options, since ``--dtype`` can name only
    fields.
    """
    if not request.sources:  # a comparison with the store has no sources, and so no command
        return error
    lines, recipe = [error.cause], request.recipe
    for way in error.ways:
        fields, dtypes = dict(recipe.fields), dict(recipe.dtypes)
        for column, dtype in way.dtypes.items():
            own = (field for field, where in recipe.fields.items() if variable_in(where, [column]) == column)
            field = next(own, default_field(column))
            if (are_columns_of_data or way.are_columns_of_data) and fields:
                fields.setdefault(field, column)
            dtypes[field] = dtype
        changed = request.with_recipe(
            fields=fields,
            dtypes=dtypes,
            header=recipe.header if way.header is None else way.header,
            footer=recipe.footer if way.footer is None else way.footer,
            missing=(*recipe.missing, *way.missing),
            decimal=way.decimal or recipe.decimal,
        )
        lines += [f"  {way.condition}:", f"    {changed.command()}"]
    return SourceError("\n".join(lines))


def _table_of(file: SourceFile) -> TableFile:
    assert file.contents.table is not None
    return file.contents.table


def require_one_family(families: list[list[SourceFile]], request: IngestRequest) -> None:
    """Stop if the tables fall into several families, which are sets of tables with the same columns."""
    filled = [family for family in families if any(_table_of(file).rows for file in family)]
    if len(filled) < 2:
        return
    lines = ["The tables have different columns, so they do not continue one another:"]
    for family in filled[:_MOST_FAMILIES_SHOWN]:
        lines.append(f"  {family[0].source.name}: {listing(_table_of(family[0]).columns, 6)}")
    first, second = filled[:2]
    own, other = _table_of(first[0]), _table_of(second[0])
    only_first = replace(request, sources=tuple(file.source.url for file in first))
    keys = [name for number, name in enumerate(other.columns) if is_an_id(name) or number == 0]
    shared = [name for name in keys if name in own.columns and name not in other.indexes and other.has_header]
    labels = tuple(file.source.url for file in second if not is_a_submission(file.source.name))
    if shared and labels and len(first) <= _MOST_FILES_NAMED:
        joined = only_first.with_recipe(labels=labels)
        lines += [f"To join the first two kinds by {shared[0]}:", f"  {joined.command()}"]
    elif fields := _row_for_row([file for family in filled for file in family]):
        paired = request.with_recipe(fields=fields)
        lines += ["If they hold fields of the same rows, in order:", f"  {paired.command()}"]
    if len(first) <= _MOST_FILES_NAMED:
        lines += ["To take only the first kind:", f"  {only_first.command()}"]
    raise SourceError("\n".join([*lines, "A table that names the rows of another goes in --labels."]))


def _row_for_row(files: list[SourceFile]) -> dict[str, str]:
    """Return ``--field`` values that pair the tables row by row, or nothing if their numbers of rows differ.

    Files such as X_train and X_test, or X_1 and X_2, give one field.
    """
    for spelling, placeholder in ((SPLIT_WORD, "{split}"), ("[0-9]+", "{part}")):
        kinds: dict[str, list[SourceFile]] = {}
        for file in files:
            kinds.setdefault(re.sub(spelling, placeholder, escape(file.source.name)), []).append(file)
        if len({tuple(_table_of(file).rows for file in kind) for kind in kinds.values()}) == 1:
            break
    else:
        return {}
    namer, fields = FieldNamer(), dict[str, str]()
    for pattern, (file, *others) in kinds.items():
        stem = re.sub(r"[-_]?\{\w+\}", "", pattern.rpartition("/")[2]).partition(".")[0]
        where = pattern if others or "{split}" in pattern else escape(file.source.name)
        name = namer.claim((stem.strip("-_") or "y") if fields else MATRIX_FIELD)
        table = _table_of(file)
        fields[name] = where if len(table.columns) - len(table.indexes) == 1 else f"{where}::*"
    return fields if len(fields) <= _MOST_FIELDS_PAIRED else {}
