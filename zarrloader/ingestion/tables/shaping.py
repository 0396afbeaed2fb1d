"""Gives the tables among the sources their variables, so that the guess can treat them like files of arrays.

``prepare`` calls it first. Tables with the same columns form a "family", whose column types are settled together.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from zarrloader.errors import UsageError
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.guess.arrangements import pair_tables
from zarrloader.ingestion.guess.table_paths import partitions_of
from zarrloader.ingestion.guess.words import is_surely_a_label
from zarrloader.ingestion.patterns import files_part, match_below
from zarrloader.ingestion.recipe import Recipe
from zarrloader.ingestion.request import IngestRequest
from zarrloader.ingestion.tables.commands import require_one_family, with_commands
from zarrloader.ingestion.tables.requested import default_field, requested_types
from zarrloader.store.store import Store
from zarrloader.tables.features import MATRIX_FIELD, OTHER_NUMBERS, is_a_feature
from zarrloader.tables.grouping import group_by_columns, require_alike_ends
from zarrloader.tables.table import TableFile, UnclearTable
from zarrloader.text import listing

if TYPE_CHECKING:
    from zarrloader.tables.variables import TableVariables

#: The key in a store's record of sources.
RECORD_KEY = "tables"
#: If more columns of numbers than this each become a field, a hint suggests one matrix.
_FEW_COLUMNS = 8
_MOST_FIELDS_IN_HINT = 3


class ShapedTables(NamedTuple):
    inventory: Inventory
    notices: list[str]
    #: The entries about tables for the store's record, from earlier ingests and from this one.
    remembered: dict[str, Any]


def shape_tables(inventory: Inventory, request: IngestRequest, base: Store | None) -> ShapedTables:
    """Return the inventory with variables for each table. Other files are unchanged."""
    recorded = base.sources().get(RECORD_KEY, {}) if base else {}
    files = {file.source.name: file for file in inventory.files if file.contents.table}
    tables = {name: file.contents.table for name, file in files.items() if file.contents.table}
    if base is None:
        _require_use_for_options(tables, request)
        request = request.with_recipe(
            fields=pair_tables(inventory.files, request.recipe).fields or request.recipe.fields
        )
    recorded = recorded | require_alike_ends(tables, recorded)
    families = [[files[name] for name in names] for names in group_by_columns(tables)]
    if request.sources and not request.recipe.fields:
        require_one_family(families, request)
    shaped: dict[str, SourceFile] = {}
    notices = []
    for family in families:
        from zarrloader.tables.variables import TableVariables  # it imports pyarrow

        own = {file.source.name: tables[file.source.name] for file in family}
        recipe = _for_family(request.recipe, own, inventory.anchors)
        requested = requested_types(recipe, {name for table in own.values() for name in table.columns}, base)
        try:
            variables = TableVariables(family, requested, partitions_of(family, base), base, recorded)
        except UnclearTable as error:
            raise with_commands(error, request, are_columns_of_data=True) from None
        shaped |= {file.source.url: file._replace(contents=each) for file, each in zip(family, variables.contents())}
        notices += [*variables.notices, *(_hints(variables, own, request) if base is None else ())]
        recorded = variables.remembered
    if shaped:
        inventory = replace(inventory, files=tuple(shaped.get(file.source.url, file) for file in inventory.files))
    return ShapedTables(inventory, notices, {RECORD_KEY: recorded} if recorded else {})


def _for_family(recipe: Recipe, tables: dict[str, TableFile], anchors: tuple[str, ...]) -> Recipe:
    """Drop the fields whose patterns name other files, if these tables have no header.

    All such tables have a column1, so those fields would otherwise seem to name their columns too.
    """
    if any(table.has_header for table in tables.values()):
        return recipe
    fields = {
        field: where
        for field, where in recipe.fields.items()
        if not (files := files_part(where)) or any(match_below(files, name, anchors) for name in tables)
    }
    return replace(recipe, fields=fields or recipe.fields)


def _require_use_for_options(tables: dict[str, TableFile], request: IngestRequest) -> None:
    recipe = request.recipe
    if (recipe.header, recipe.footer) != (None, None) and not any(table.delimiter for table in tables.values()):
        raise UsageError(
            "--header and --footer are for text tables, and none would be read. Leave them out, or name such a table."
        )
    if recipe.missing and not (tables or recipe.labels):
        raise UsageError("--missing is for the cells of tables and label tables, and there is none. Leave it out.")


def _hints(variables: TableVariables, tables: dict[str, TableFile], request: IngestRequest) -> Iterator[str]:
    """Yield hints about numbers that seem to stand for missing values, and about many columns that
    could be one matrix.
    """
    sentinels = {name: number for table in tables.values() for name, number in table.sentinels.items()}
    if sentinels := {name: number for name, number in sentinels.items() if name in variables.taken}:
        numbers = tuple(dict.fromkeys(sentinels.values()))
        command = request.with_recipe(missing=(*request.recipe.missing, *numbers)).command_to_redo()
        where = f"{listing(numbers)} recurs in {listing(sentinels, 4)}, far from all other values"
        yield f"{where}. If it stands for a missing value:\n  {command}"
    names, targets = variables.types.names, variables.matrices.targets
    if not request.recipe.fields and not variables.matrices.columns and len(variables.types.numeric) > _FEW_COLUMNS:
        apart = [*targets, *(name for name in names if not is_a_feature(name) or is_surely_a_label(name))]
        apart = list(dict.fromkeys(apart))[:_MOST_FIELDS_IN_HINT]
        if not targets and not any(map(is_surely_a_label, apart)):
            apart.append(names[-1])
        fields = {MATRIX_FIELD: OTHER_NUMBERS} | {default_field(name): name for name in apart if name != MATRIX_FIELD}
        command = request.with_recipe(fields=fields).command_to_redo()
        yield f"Each column becomes a field. One matrix loads much faster, as with:\n  {command}"
