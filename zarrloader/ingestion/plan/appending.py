"""Makes the planned fields fit the store that they are appended to, or raises an error that says how they differ.

``planner`` calls ``fit_to_store``. Appends from Python objects and from repositories use the smaller functions here
too.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from zarrloader.arrays import TEXT, DType, fits
from zarrloader.casting import NUMBER_KINDS, Cast
from zarrloader.errors import SourceError
from zarrloader.ingestion.plan.agreement import described, fits_into
from zarrloader.ingestion.plan.plan import FieldOrigin, PlannedField
from zarrloader.ingestion.plan.segments import RowSegment
from zarrloader.ingestion.plan.volumes import has_spatial_axes, shape_for
from zarrloader.media import CONTENTS
from zarrloader.rows import Csr, Rows
from zarrloader.store.layouts import RaggedLayout
from zarrloader.store.schema import PROVENANCE, Field, categories_path, content_of
from zarrloader.store.store import Store
from zarrloader.text import listing
from zarrloader.writing.row_hashes import is_missing
from zarrloader.writing.specs import FieldSpec, TextAs

#: The NumPy kinds that have a missing value: text, floats, complex numbers and times.
_KINDS_WITH_MISSING_VALUES = "OfcmM"
FLOAT: DType = np.dtype(np.float64)


@dataclass(frozen=True)
class FittedFields:
    fields: list[PlannedField]
    #: For each variable that is left out, by name, the reason.
    skipped: dict[str, str]
    notices: list[str]


def spelt_as_in(base: Store, fields: Sequence[PlannedField]) -> list[PlannedField]:
    """Give the fields the letter case that they have in the store.

    A lone variable goes to the field x, whatever its name.
    """
    spellings = {name.casefold(): name for name in base.fields}
    names = [spellings.get(planned.name.casefold(), planned.name) for planned in fields]
    if len(names) == 1 and names[0] not in base.fields and next(iter(base.fields)) == "x":
        names = ["x"]
    return [planned.with_spec(name=name) for planned, name in zip(fields, names)]


def fit_to_store(
    base: Store, fields: Sequence[PlannedField], example: RowSegment, complete: Collection[str]
) -> FittedFields:
    """Return the fields in the store's order and with its types, without ``source_file`` and ``source_row``.

    A field gets another type only if ``needed_type`` says so. Floats are assumed to have missing values, unless their
    field is among the ``complete`` ones. Messages name the files of the segment ``example``.
    """
    offered = {planned.name: planned for planned in fields}
    fitted, notices = [], []
    for stored in base.fields.values():
        if stored.name in PROVENANCE:
            continue
        blank = FieldSpec(
            stored.name, stored.shape, dtype_of_values(stored), content=content_of(stored), axes=stored.axes
        )
        example_url = example.source_of(stored.name).url
        if stored.name in offered:
            planned = offered.pop(stored.name)
            if stored.name not in complete and (needed := needed_type(base, stored, planned.spec)) is not None:
                blank = replace(blank, dtype=needed)
            if planned.may_widen and fits(stored.shape, planned.spec.shape):
                blank = replace(blank, shape=planned.spec.shape)
            planned = _in_stored_type(planned, blank, base.storage.url, example_url)
        else:
            lack = f"{example_url} gives only {listing(planned.name for planned in fields)}"
            notices.append(may_be_lacking(base, stored, lack))
            if has_spatial_axes(stored.axes) and stored.name not in base.catalogue.added:
                blank = replace(blank, shape=shape_for(stored.shape, stored, some_lack_it=True))
            else:
                blank = replace(blank, dtype=type_when_lacking(stored))
            planned = PlannedField(blank, FieldOrigin.NOWHERE)
        fitted.append(planned)
    # A label table's column that was all empty so far made no field. Now that it has values, it adds one.
    for name in [name for name, planned in offered.items() if planned.origin is FieldOrigin.TABLE]:
        if offered[name].variable in base.sources().get("optional", []):
            planned = offered.pop(name)
            fitted.append(planned.with_spec(dtype=_with_missing_values(planned.spec.dtype)))
    skipped = {planned.comes_from: "the repository has no such field" for planned in offered.values()}
    return FittedFields(fitted, skipped, notices)


def needed_type(base: Store, field: Field, given: FieldSpec) -> DType | None:
    """Return the type that a stored field must change to for the ``given`` values, or None if it can keep its type.

    Integers become floats to hold NaN, and a field that has only missing values takes the type of its first real ones.
    """
    stored = dtype_of_values(field)
    if stored.kind in "biu" and given.dtype.kind == "f" and field.layout != "ragged" and not given.is_ragged:
        return FLOAT
    kinds = {stored.kind, given.dtype.kind}
    if len(kinds) > 1 and not kinds <= NUMBER_KINDS and not given.shape and has_no_values(base, field):
        return _with_missing_values(given.dtype)
    return None


def has_no_values(store: Store, field: Field) -> bool:
    """Whether the field is missing in every row, so that its type was only a default."""
    if field.shape or dtype_of_values(field).kind not in _KINDS_WITH_MISSING_VALUES:
        return False
    if field.kind == "category":
        return not len(store.arrays[categories_path(field.name)])
    return all(
        np.isin(start + np.flatnonzero(~is_missing(rows.to_dense())), store.erased).all()
        for start, rows in store.slabs(field)
    )


def has_nan(rows: Rows) -> bool:
    return any(np.isnan(run).any() for run in ([rows.data] if isinstance(rows, Csr) else rows.runs()))


def _with_missing_values(dtype: DType) -> DType:
    return dtype if dtype.kind in _KINDS_WITH_MISSING_VALUES else FLOAT


def may_be_lacking(base: Store, field: Field, lack: str) -> str:
    """Return the notice for appended rows that lack a stored field, or raise ``SourceError`` if they must have it.

    ``lack`` is the part of the error that says which fields the new rows do have.
    """
    problem = f"{base.storage.url} has the field {field.name}, and {lack}"
    is_added = field.name in base.catalogue.added
    if is_added and field.layout == "sparse":
        return f"The new rows lack {field.name}, which is sparse, so they get zeros."
    if not (is_added or field.name in base.sources().get("optional", [])):
        raise SourceError(f"{problem}. Give it too (for files, name its variable with --field), or use a new place.")
    return f"The new rows lack {field.name}, so they get missing values."


def type_when_lacking(field: Field) -> DType:
    """Return the type that a stored field needs once some rows lack it."""
    return _with_missing_values(dtype_of_values(field)) if field.layout == "dense" else dtype_of_values(field)


def stored_spec(store: Store, field: Field) -> FieldSpec:
    """Describe a stored field as a row stream would give it, which is with its categories as text."""
    features = store.features(field.name)
    is_category = field.kind == "category"
    return FieldSpec(
        field.name,
        field.shape,
        dtype_of_values(field),
        TextAs.CATEGORY if is_category else TextAs.STRINGS,
        categories=tuple(store.categories(field.name).tolist()) if is_category else (),
        features=None if features is None else tuple(features.tolist()),
        source_nonzeros=store.entries_per_row(field) if field.layout == "sparse" else None,
        mean_values=_mean_values(store, field),
        content=content_of(field),
    )


def _mean_values(store: Store, field: Field) -> float:
    if field.layout != "ragged":
        return 0.0
    return store.entries_per_row(field) * math.prod(RaggedLayout(field).entry_shape)


def dtype_of_values(stored: Field) -> DType:
    """Return the type of a field's values. For categories that is text, and not the type of their codes."""
    return TEXT if stored.kind == "category" else stored.dtype


def _in_stored_type(planned: PlannedField, stored: FieldSpec, store_url: str, example_url: str) -> PlannedField:
    spec, dtype = planned.spec, stored.dtype
    convertible = dtype.kind == spec.dtype.kind or {dtype.kind, spec.dtype.kind} <= NUMBER_KINDS
    if not (fits_into(spec, stored) and convertible):
        step = "Ingest these files into a new place."
        if spec.content and stored.content in CONTENTS:
            step = f"To read them the same way, give --dtype {stored.name}={stored.content}."
        elif len(spec.shape) == len(stored.shape) and (axes := _axes_of_other_size(spec, stored)):
            step = f"They differ along {listing(axes)}. Put them on one grid, or ingest them apart."
        elif spec.shape != stored.shape and len(spec.shape) == len(stored.shape):
            step = f"{step} Samples of different sizes need all the files to be ingested again, together."
        raise SourceError(
            f"{stored.name} is {described(stored)} in {store_url}, and {described(spec)} in {example_url}. {step}"
        )
    if stored.is_ragged:
        planned = planned.as_ragged().with_spec(shape=stored.shape, content=stored.content)
    if spec.dtype == dtype:
        return planned
    rounding = "Allow rounding with --dtype, or ingest" if dtype.kind in "fc" else "Ingest"
    exact = Cast(advice=f", its type in {store_url}. {rounding} all the files again, with --overwrite.")
    return replace(planned.with_spec(dtype=dtype), cast=exact)


def _axes_of_other_size(given: FieldSpec, stored: FieldSpec) -> list[str]:
    return [
        axis
        for axis, ours, theirs in zip(stored.axes, stored.shape, given.shape)
        if axis and ours not in (theirs, None)
    ]
