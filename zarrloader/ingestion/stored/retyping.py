"""Converts stored fields to the types that appended rows need, within the append's own transaction.

There are three cases. A field of integers or booleans becomes float64 when its first missing value arrives. A field
that has had only missing values takes the type of its first real ones. And a ragged field's samples may begin to vary
along further axes. The old arrays stay as an earlier edition, for the earlier manifest versions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from zarrloader.arrays import TEXT, Array, fits
from zarrloader.casting import Cast
from zarrloader.ingestion.plan.agreement import type_name
from zarrloader.ingestion.plan.appending import dtype_of_values, stored_spec
from zarrloader.rows import Rows
from zarrloader.store.large_rows import take_or_stream
from zarrloader.store.schema import PROVENANCE, Field, categories_path, features_path
from zarrloader.store.staging import PIECES
from zarrloader.store.store import Store
from zarrloader.store.transaction import Transaction
from zarrloader.text import format_shape, notice
from zarrloader.writing.executors import Executors
from zarrloader.writing.geometry import geometry_for_added_fields, laid_out
from zarrloader.writing.in_process import IterableStream, slab_spans
from zarrloader.writing.shards import write_shards
from zarrloader.writing.specs import FieldSpec, TextAs

#: The cast for integers that become floats, so that NaN can stand for a missing value.
BESIDE_MISSING = Cast(
    advice=" exactly, which it needs now that a value is missing. Fill the empty cells, or first store the field as "
    "text, with add_fields and replace=True."
)


def with_types_of(specs: Sequence[FieldSpec], base: Store, transaction: Transaction, executors: Executors) -> Store:
    """``base`` with its fields rewritten so that these specs fit.

    Readers see that only when the append is committed.
    """
    changed = [_new_spec(spec, base) for spec in specs if spec.name not in PROVENANCE and not _is_stored(spec, base)]
    if not changed:
        return base
    stream = IterableStream(
        {spec.name: _old_rows(spec, base, start, stop) for spec in changed}
        for start, stop in slab_spans(changed, 0, base.rows)
    )
    written = write_shards(transaction, geometry_for_added_fields(changed, stream, base), stream, executors)
    transaction.storage.delete(transaction.storage.list(PIECES))
    for spec in changed:
        notice(_about(spec, base))

    replaced = {categories_path(name) for name in written.fields} | {features_path(name) for name in written.fields}
    arrays = {path: spec for path, spec in base.catalogue.arrays.items() if path not in replaced} | written.arrays
    fields = dict(sorted((base.fields | written.fields).items(), key=lambda item: item[0] in PROVENANCE))
    return Store(base.storage, replace(base.catalogue, fields=fields, arrays=arrays))


def in_type(rows: Rows, spec: FieldSpec) -> Rows:
    """Convert rows from before their field changed to the type of ``spec``."""
    if rows.dtype == spec.dtype:
        return rows
    if rows.dtype.kind not in "biu":  # any other field changes its type only if all its values were missing
        return laid_out(spec).layout.missing(len(rows))

    def as_floats(values: Array) -> Array:
        return BESIDE_MISSING.apply(values, spec.dtype, f"In the earlier rows of {spec.name}")

    return rows.converted(as_floats)


def _is_stored(spec: FieldSpec, base: Store) -> bool:
    field = base.fields.get(spec.name)
    return field is not None and spec.dtype == dtype_of_values(field) and not _is_wider(spec, field)


def _is_wider(spec: FieldSpec, field: Field) -> bool:
    return spec.is_ragged and not spec.content and not fits(spec.shape, field.shape)


def _new_spec(spec: FieldSpec, base: Store) -> FieldSpec:
    if spec.name not in base.fields:
        return replace(spec, edition=base.catalogue.next_edition(spec.name))
    stored = stored_spec(base, base.fields[spec.name])
    if _is_wider(spec, base.fields[spec.name]):
        stored = replace(stored, shape=spec.shape)
    text_as = TextAs.STRINGS if spec.text_as is TextAs.STRINGS else TextAs.CATEGORY
    return replace(stored, dtype=spec.dtype, text_as=text_as, categories=(), edition=base.edition(spec.name) + 1)


def _old_rows(spec: FieldSpec, base: Store, start: int, stop: int) -> Rows:
    field = base.fields.get(spec.name)
    if field is None or (field.kind != "number" and field.layout != "ragged"):
        return laid_out(spec).layout.missing(stop - start)
    return in_type(take_or_stream(base, field, np.arange(start, stop)), spec)


def _about(spec: FieldSpec, base: Store) -> str:
    field = base.fields.get(spec.name)
    if field is not None and _is_wider(spec, field):
        return f"The samples of {spec.name} now differ along further axes, so its shape is {format_shape(spec.shape)}."
    if field is None or dtype_of_values(field) == TEXT or field.dtype.kind not in "biu":
        return f"{spec.name} has its first values, so it is stored as {type_name(spec.dtype)} from now on."
    return (
        f"{spec.name} has its first missing value, which {field.dtype} cannot hold, so it is stored as {spec.dtype} "
        "from now on. Its values are the same."
    )
