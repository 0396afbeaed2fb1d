"""Stops an append whose options ask for something of the stored rows, since an append never changes those.

``job`` calls it once the files that are stored already have been set aside.
"""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from zarrloader.errors import UsageError
from zarrloader.ingestion.adding.new_sources import NarrowedAppend
from zarrloader.ingestion.recipe import Recipe
from zarrloader.ingestion.request import IngestRequest
from zarrloader.ingestion.tables.shaping import RECORD_KEY
from zarrloader.store.erasure import digest_of
from zarrloader.store.schema import PROVENANCE, Field
from zarrloader.store.store import Store
from zarrloader.store.transaction import Mode
from zarrloader.text import listing, notice


def require_options_to_hold(asked: IngestRequest, narrowed: NarrowedAppend) -> None:
    """Raise ``UsageError`` if options that the store was not made with would have no effect, or only half of it."""
    store, recipes = narrowed.stored.store, narrowed.stored.record.recipes
    changed = _not_in(recipes, asked.recipe)
    causes = [
        f"{name} is stored as {store.fields[name].dtype}, and --dtype asks for {dtype}"
        for name, dtype in changed.dtypes.items()
        if name in store.fields and _is_another_type(store.fields[name], dtype)
    ]
    if changed.missing and (holders := list(_holding(store, changed.missing))):
        causes.append(f"Stored rows of {listing(holders, 4)} hold what --missing now names: {listing(changed.missing)}")
    options = shlex.join(replace(changed, missing=()).arguments())
    if options and narrowed.found and not narrowed.listing.sources:
        causes.append(f"No file is new, and the stored ones were read without {options}")
    if causes:
        again = replace(narrowed.request, mode=Mode.OVERWRITE, force=False).command()
        raise UsageError(
            f"{causes[0]}. An append never changes a stored row, so nothing was written. Leave that option out, "
            f"correct the rows with add-fields --replace, or replace {asked.to} and its manifests (overwrite=True):"
            f"\n  {again}"
        )
    if options and narrowed.found:
        notice(f"Only the new files are read with {options}.")


def _is_another_type(field: Field, dtype: str) -> bool:
    if field.kind != "number" or dtype not in np.sctypeDict or np.dtype(dtype).kind not in "biufc":
        return False
    # Whole numbers do become float64 with their first missing value.
    return field.dtype != dtype and not (field.dtype.kind in "biu" and dtype == "float64")


def _not_in(recipes: Collection[Recipe], asked: Recipe) -> Recipe:
    """Return the options for reading values that are asked for, and that none of the earlier recipes has."""
    single: dict[str, Any] = {
        option: getattr(asked, option)
        for option in ("encoding", "header", "footer", "decimal", "raw")
        if all(getattr(each, option) != getattr(asked, option) for each in recipes)
    }
    fields = {(name, where.removesuffix("?")) for each in recipes for name, where in each.written_fields.items()}
    dtypes = {pair for each in recipes for pair in each.dtypes.items()}
    return Recipe(
        fields={k: v for k, v in asked.written_fields.items() if fields and (k, v.removesuffix("?")) not in fields},
        dtypes={name: dtype for name, dtype in asked.dtypes.items() if (name, dtype) not in dtypes},
        decode=None if any((each.decode is not False) == asked.decode for each in recipes) else asked.decode,
        missing=tuple(text for text in asked.missing if not any(text in each.missing_cells for each in recipes)),
        **single,
    )


def _holding(store: Store, missing: Collection[str]) -> Iterator[str]:
    """Yield the fields, and the columns that became codes, which hold one of these texts or numbers."""
    from zarrloader.tables.missing_values import is_named_missing  # it imports pyarrow
    from zarrloader.tables.variables import CODES_OF

    for key, digests in store.sources().get(RECORD_KEY, {}).items():
        if key.startswith(CODES_OF) and any(digest_of(text) in digests for text in missing):
            yield key.removeprefix(CODES_OF)
    for name, field in store.fields.items():
        is_from_cells = field.layout == "dense" and (not field.shape or store.features(name) is not None)
        if is_from_cells and field.dtype.kind in "Oiuf" and name not in (*PROVENANCE, *store.catalogue.added):
            slabs = (store.decode(field, rows.to_dense()) for _, rows in store.slabs(field))
            if any(is_named_missing(values, missing).any() for values in slabs):
                yield name
