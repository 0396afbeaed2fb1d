"""Compares the values that are given for a field with the values that the field already has.

``add_fields`` and ``map`` need this to do nothing when they are run twice, and to refuse other values without
``replace``.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from zarrloader.arrays import Array
from zarrloader.casting import NUMBER_KINDS, Cast
from zarrloader.errors import SourceError, UsageError
from zarrloader.ingestion.plan.agreement import described, fits_into
from zarrloader.ingestion.plan.appending import stored_spec
from zarrloader.rows import Dense, Rows, Streamed, as_ragged
from zarrloader.store.large_rows import take_or_stream
from zarrloader.store.layouts import layout_of
from zarrloader.store.schema import ROW
from zarrloader.store.store import Store
from zarrloader.writing.row_hashes import is_missing
from zarrloader.writing.specs import FieldSpec
from zarrloader.writing.spool import NumberedRows


def require_stored(store: Store, spec: FieldSpec, parts: Iterable[NumberedRows]) -> None:
    """Raise unless each given value equals the stored one, or the stored one is missing."""
    if difference := difference_from_stored(store, spec, parts, may_fill=True):
        raise UsageError(
            f"{store.storage.url} has the field {spec.name} already, {difference}. Leave it out, choose another name, "
            "or replace its values with replace=True (--replace). If the data was sorted, name its rows with a stored "
            f"identifier or with {ROW}."
        )


def difference_from_stored(
    store: Store, spec: FieldSpec, parts: Iterable[NumberedRows], may_fill: bool = False
) -> str | None:
    """Words that say how the given values differ from the stored ones, or None if they do not.

    Erased rows are ignored. With ``may_fill``, so are the rows whose stored value is missing.
    """
    old = stored_spec(store, store.fields[spec.name])
    kinds = {spec.dtype.kind, old.dtype.kind}
    if not fits_into(spec, old) or (len(kinds) > 1 and not kinds <= NUMBER_KINDS):
        return f"as {described(old)}"
    if spec.features and spec.features != old.features:
        return "with other features"
    for numbers, slab in parts:
        try:
            row = _first_other_value(store, spec.name, numbers, slab[spec.name], may_fill)
        except SourceError:
            return f"as {described(old)}, which does not hold the given values"
        if row is not None:
            return f"with other values, as in row {row}"
    return None


def _first_other_value(store: Store, name: str, numbers: Array, given: Rows, may_fill: bool) -> int | None:
    live = np.flatnonzero(~np.isin(numbers, store.erased))
    if not len(live):
        return None
    field = store.fields[name]
    numbers, given = (numbers, given) if len(live) == len(numbers) else (numbers[live], given[live])
    stored = store.with_text(field, take_or_stream(store, field, numbers))
    if given.dtype != stored.dtype:
        given = given.converted(lambda values: Cast().apply(values, stored.dtype, name))
    if field.layout == "ragged":
        given = as_ragged(given, len(field.shape))
    elif field.kind != "category":
        given = layout_of(field).adopt(given)
    differs = given.hashes() != stored.hashes()
    if may_fill and isinstance(stored, Dense):
        differs &= ~is_missing(stored.values).reshape(len(stored), -1).all(axis=1)
    elif may_fill and isinstance(stored, Streamed):
        differs &= stored.is_ragged or not all(is_missing(run).all() for run in stored.runs())
    # In a field that was not added, an empty or all-zero sample is a real value.
    elif may_fill and name in store.catalogue.added:
        differs &= stored.hashes() != layout_of(field).missing(1).hashes()
    return int(numbers[differs.argmax()]) if differs.any() else None
