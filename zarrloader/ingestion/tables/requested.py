"""Translates ``--field``, ``--dtype`` and the stored fields' types into requests about a table's columns.

The options speak of fields, and ``zarrloader.tables`` knows only columns. ``shaping`` passes the result on to it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from zarrloader.arrays import TEXT
from zarrloader.ingestion.patterns import FILES_END, split_index
from zarrloader.ingestion.plan.appending import has_no_values
from zarrloader.ingestion.plan.naming import FieldNamer
from zarrloader.ingestion.recipe import MULTIHOT, RAGGED, TEXT_TYPES, Recipe
from zarrloader.media import CONTENTS
from zarrloader.sources.packing.layers import without_compression
from zarrloader.store.store import Store
from zarrloader.tables.features import ONLY_VARIABLE, OTHER_NUMBERS, default_field_name
from zarrloader.tables.formats import COLUMNAR_ENDINGS, MAYBE_DELIMITED_ENDINGS, TEXT_ENDINGS
from zarrloader.tables.table import RequestedTypes


def requested_types(recipe: Recipe, columns: Collection[str], base: Store | None) -> RequestedTypes:
    """Return which of the columns are named, and which must be text, numbers or ragged."""
    named = {variable_in(where, columns): field for field, where in recipe.fields.items()}
    field_of = named or {column: default_field(column) for column in columns}
    in_store = {} if base is None else base.fields
    stored = {
        column: TEXT if in_store[field].kind == "category" else in_store[field].dtype
        for column, field in field_of.items()
        if field in in_store
    }
    asked = {column: recipe.dtypes[field] for column, field in field_of.items() if field in recipe.dtypes}
    texts = {column for column, dtype in asked.items() if dtype in TEXT_TYPES}
    texts |= {column for column, dtype in stored.items() if dtype == TEXT} - _without_values(field_of, base)
    ragged = {column for column, dtype in asked.items() if dtype in (RAGGED, *CONTENTS)}
    ragged |= {column for column in stored if in_store[field_of[column]].layout == "ragged"}
    numbers = {column for column, dtype in asked.items() if dtype != MULTIHOT} - texts - ragged
    scalars = frozenset(column for column in stored if not in_store[field_of[column]].shape)
    return RequestedTypes(
        frozenset(named),
        frozenset(texts),
        frozenset(numbers),
        stored,
        frozenset(ragged),
        asked,
        scalars,
        recipe.decimal,
    )


def _without_values(field_of: Mapping[str, str], base: Store | None) -> set[str]:
    """Return the columns whose field is stored as text only because all its cells so far were empty."""
    if base is None:
        return set()
    texts = {name for name, field in base.fields.items() if field.kind == "category"}
    return {column for column, name in field_of.items() if name in texts and has_no_values(base, base.fields[name])}


def variable_in(where: str, columns: Collection[str]) -> str:
    """Return the part of a ``--field`` value that names columns, without the files and the index."""
    if where in columns or where == OTHER_NUMBERS:
        return where
    body, _ = split_index(where)
    _, mark, variable = body.partition(FILES_END)
    if mark:
        return variable.replace("{{", "{").replace("}}", "}")
    names_files = without_compression(body.lower()).endswith(
        (*COLUMNAR_ENDINGS, *TEXT_ENDINGS, *MAYBE_DELIMITED_ENDINGS)
    )
    return ONLY_VARIABLE if names_files and body not in columns else body


def default_field(column: str) -> str:
    """Return the name that a column's field gets, unless another field has that name."""
    return FieldNamer().claim(default_field_name(column))
