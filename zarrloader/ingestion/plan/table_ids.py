"""Matches the rows of paired tables, such as X.csv and y.csv, by a column of ids if both have one.

Without this they would be paired by position, which is wrong if one is sorted differently. ``prepare`` calls it after
the guess.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import Inventory
from zarrloader.ingestion.plan.groups import VariableGroup
from zarrloader.ingestion.plan.interpretation import Interpretation
from zarrloader.ingestion.plan.taken import read_from_source
from zarrloader.sources.dense import InMemory
from zarrloader.sources.file import Source
from zarrloader.sources.values import byte_count
from zarrloader.tables.features import is_an_id
from zarrloader.tables.table import RequestedTypes, TableFile

#: The largest variable that can be reordered, since that is done in memory.
_MOST_BYTES = 1 << 30


def joined_by_ids(interpretation: Interpretation, inventory: Inventory) -> Interpretation:
    tables = {file.source.url: file.contents.table for file in inventory.files if file.contents.table}
    if len(tables) < 2 or not interpretation.recipe.fields:
        return interpretation
    groups, notices = [], []
    for group, cohort in interpretation.groups:
        for partner in {source.url: source for source in (group.partners or {}).values()}.values():
            ours, theirs = group.contents.table, tables.get(partner.url)
            if ours and theirs and (found := _order(group.source, ours, partner, theirs)):
                group = _reordered(group, partner, found[1])  # noqa: PLW2901
                notices.append(f"The rows of {partner.name} are matched to those of {group.source.name} by {found[0]}.")
        groups.append((group, cohort))
    return replace(interpretation, groups=tuple(groups), notices=(*interpretation.notices, *notices[:3]))


def _order(source: Source, ours: TableFile, partner: Source, theirs: TableFile) -> tuple[str, Array] | None:
    """Return the name of the column of ids, and the partner's row for each of ours.

    Return None if the rows are in the same order, or if the tables share no ids. Raise if the ids cannot be matched.
    """
    differing = None
    for name, other in _shared_ids(ours, theirs) if ours.rows == theirs.rows > 0 else ():
        wanted, given = _cells(source, ours, name), _cells(partner, theirs, other)
        row_of = {cell: row for row, cell in enumerate(given)}
        is_a_key = len(row_of) == len(given) == len(set(wanted))
        if wanted == given:
            if is_a_key and name not in ours.indexes:
                return None
        elif is_a_key and row_of.keys() == set(wanted):
            return name, np.array([row_of[cell] for cell in wanted])
        elif differing is None and _names_rows(ours, name):
            row = next(row for row, cell in enumerate(wanted) if cell != given[row])
            differing = f"both have the column {name}, and row {row + 1:,} has {wanted[row]} in one and {given[row]}"
    if differing:
        raise SourceError(
            f"{source.name} and {partner.name} {differing} in the other. Their values differ or repeat, so the rows "
            f"cannot be paired. Correct one table, or leave out --field and give {partner.name} as --labels."
        )
    return None


def _shared_ids(ours: TableFile, theirs: TableFile) -> Iterator[tuple[str, str]]:
    """Yield the columns that could be shared ids, as each table spells them.

    A data frame's index comes last, since it often just counts the rows.
    """
    spelt = {name.casefold(): name for name in theirs.columns if ours.has_header and theirs.has_header}
    first = next(iter(theirs.columns)) if len(theirs.columns) > 1 else None
    for name in sorted(ours.columns, key=lambda name: name in ours.indexes):
        other = spelt.get(name.casefold())
        if other and (_names_rows(ours, name) or other == first):
            yield name, other


def _names_rows(table: TableFile, column: str) -> bool:
    return column in table.indexes or is_an_id(column)


def _cells(source: Source, table: TableFile, name: str) -> list[str]:
    from zarrloader.tables.column_types import ColumnTypes  # these import pyarrow
    from zarrloader.tables.columns import ColumnData, WantedColumns

    how = ColumnTypes({source.name: table}, RequestedTypes(texts=frozenset([name])), {}).of(table, name)
    cells = read_from_source(source, ColumnData(WantedColumns(table, {name: how}), name, how)).tolist()
    return [str(cell).removesuffix(".0") for cell in cells]


def _reordered(group: VariableGroup, partner: Source, order: Array) -> VariableGroup:
    variables = dict(group.variables)
    for name, variable in group.variables.items():
        if group.source_of(name).url == partner.url:
            data = variable.data
            if data.elements or byte_count(data.shape, data.dtype) > _MOST_BYTES:
                raise SourceError(
                    f"{partner.name} has the rows of {group.source.name} in another order, and its {name} cannot be "
                    "held in memory to sort it. Give that field first, or sort both tables by their ids."
                )
            variables[name] = replace(variable, data=InMemory(read_from_source(partner, data)[order]))
    return replace(group, variables=variables)
