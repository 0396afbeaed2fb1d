"""The commands that go on where tables are unclear, or do not continue one another."""

from __future__ import annotations

import re
import shlex
from dataclasses import replace

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.patterns import SPLIT_NAMES, escape
from zarrloader.ingestion.request import IngestRequest
from zarrloader.ingestion.tables.requested import default_field, variable_in
from zarrloader.tables.families import is_a_submission
from zarrloader.tables.features import is_an_id
from zarrloader.tables.table import Table, UnclearTable
from zarrloader.text import listing

_MOST_FAMILIES_SHOWN, _MOST_FILES_NAMED = 5, 8


def with_commands(error: UnclearTable, request: IngestRequest, are_columns_of_data: bool = False) -> SourceError:
    """With ``--field``, a column of the data needs a field of its own before ``--dtype`` can name it."""
    if not request.sources:  # a comparison with the store has nothing to paste
        return error
    lines, recipe = [error.cause], request.recipe
    for way in error.ways:
        fields, dtypes = dict(recipe.fields), dict(recipe.dtypes)
        for column, dtype in (dict.fromkeys(way.texts, "text") | dict.fromkeys(way.numbers, "float64")).items():
            own = (field for field, where in recipe.fields.items() if variable_in(where, [column]) == column)
            field = next(own, default_field(column))
            if are_columns_of_data and fields:
                fields.setdefault(field, column)
            dtypes[field] = dtype
        changed = request.with_recipe(
            fields=fields,
            dtypes=dtypes,
            header=recipe.header if way.header is None else way.header,
            footer=recipe.footer if way.footer is None else way.footer,
            missing=(*recipe.missing, *way.missing),
        )
        lines += [f"  {way.condition}:", f"    {changed.command()}"]
    return SourceError("\n".join(lines))


def _table_of(file: SourceFile) -> Table:
    assert file.contents.table is not None
    return file.contents.table


def require_one_family(families: list[list[SourceFile]], request: IngestRequest) -> None:
    filled = [family for family in families if any(_table_of(file).rows for file in family)]
    if len(filled) < 2:
        return
    lines = ["The tables have different columns, so they do not continue one another:"]
    for family in filled[:_MOST_FAMILIES_SHOWN]:
        lines.append(f"  {family[0].source.name}: {listing(_table_of(family[0]).columns, 6)}")
    first, second = filled[:2]
    own, others = _table_of(first[0]).columns, _table_of(second[0]).columns
    only_first = replace(request, sources=tuple(file.source.url for file in first))
    shared = [name for name in others if name in own and (is_an_id(name) or name == next(iter(others)))]
    may_label = _table_of(second[0]).has_header and not is_a_submission(second[0].source.name)
    if shared and may_label and len(first) <= _MOST_FILES_NAMED:
        joined = only_first.with_recipe(labels=tuple(file.source.url for file in second))
        lines += [f"To join the first two kinds by {shared[0]}:", f"  {joined.command()}"]
    if len(first) <= _MOST_FILES_NAMED:
        lines += ["To take only the first kind:", f"  {only_first.command()}"]
    if not shared:
        pairing = ["--field", f"x={_pattern(first)}::*", "--field", f"y={_pattern(second)}::{escape(list(others)[-1])}"]
        lines.append(f"If they hold fields of the same rows, pair them, as in {shlex.join(pairing)}.")
    raise SourceError("\n".join([*lines, "A table that names the rows of another goes in --labels."]))


def _pattern(family: list[SourceFile]) -> str:
    name = escape(family[0].source.name)
    if len(family) == 1:
        return name
    with_split = re.sub("[A-Za-z]+", lambda word: "{split}" if word[0].lower() in SPLIT_NAMES else word[0], name)
    return with_split if with_split != name else re.sub("[0-9]+", "{part}", name, count=1)
