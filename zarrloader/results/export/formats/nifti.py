"""Exports to NIfTI. A file has one field of one row, on the grid of the volume that the row came from."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from zarrloader.arrays import Array, DType, as_bytes, spans, whole_box
from zarrloader.errors import needs_extra
from zarrloader.results.export.formats import ExportFormat
from zarrloader.results.export.selection import ROW_FIELD, SLAB_BYTES, ExportedRows
from zarrloader.sources.nifti import AFFINE, LENGTH_UNIT, SPACE, SPATIAL_AXES
from zarrloader.storage.marks import BLANK_MARK
from zarrloader.store.large_rows import row_in_chunks, shape_if_large
from zarrloader.store.layouts import RaggedLayout
from zarrloader.store.schema import Field, is_encoded
from zarrloader.store.store import Store
from zarrloader.text import format_shape

_MOST_AXES = 7
#: A longer axis needs NIfTI-2, which fewer programs read.
_LONGEST_IN_VERSION_1 = 2**15 - 1


def _obstacle(selection: ExportedRows, field: Field) -> str | None:
    store = selection.store
    if not _is_a_volume(field) or len(field.shape) > _MOST_AXES:
        return f"it is no volume, which has numbers along 2 to {_MOST_AXES} axes"
    if not (affine := _affine_of(store, field)):
        return f"no field {AFFINE} of 4 x 4 numbers says where its voxels lie, such as add_fields can give each row"
    if not selection.file_for_each_row and selection.count != 1:
        return "each volume needs a file of its own, as in 'out/{_row}.nii.gz'"
    source = _source_of(store, field)
    for row in _rows(selection):
        shape = _shape(store, field, row)
        if math.prod(shape) and _order(store, field, row) is None:
            return (
                f"it is {format_shape(shape)} in row {row}, and the {affine.name} is that of {source.name}, which is "
                f"{format_shape(_shape(store, source, row))}"
            )
        if math.prod(shape) and not np.isfinite(store.dense(affine, np.array([row]))).all():
            return f"row {row} has no {affine.name}"
    return None


def _is_a_volume(field: Field) -> bool:
    return field.kind == "number" and len(field.shape) > 1 and not is_encoded(field)


def _affine_of(store: Store, field: Field) -> Field | None:
    """The field that has the affine for a volume. A volume that was ingested with a different grid has its own."""
    affine = store.fields.get(f"{field.name}_{AFFINE}") or store.fields.get(AFFINE)
    return affine if affine and affine.shape == (4, 4) and affine.kind == "number" else None


def _source_of(store: Store, field: Field) -> Field:
    """The ingested field whose grid the affine describes."""
    if f"{field.name}_{AFFINE}" in store.fields:
        return field
    volumes = (each for each in store.fields.values() if _is_a_volume(each) and not each.name.endswith(AFFINE))
    return next(volumes, field)


def _rows(selection: ExportedRows) -> Iterator[int]:
    return (row for rows in selection.values(ROW_FIELD) for row in rows.tolist())


def _shape(store: Store, field: Field, row: int) -> tuple[int, ...]:
    if field.layout != "ragged":
        return field.shape
    return tuple(RaggedLayout(field).shapes(store.arrays, row, row + 1)[0].tolist())


def _order(store: Store, field: Field, row: int) -> list[int] | None:
    """The field's axes with the spatial ones first, or None if the row does not have the sizes of its source's grid.

    The axes' names say which are spatial. If there are no names, the sizes show whether channels come first or last.
    """
    source, shape = _source_of(store, field), _shape(store, field, row)
    names = [name for name in source.axes if name in SPATIAL_AXES]
    of_source = [source.axes.index(name) for name in names] or range(len(source.shape))[: len(SPATIAL_AXES)]
    grid = [_shape(store, source, row)[axis] for axis in of_source]
    axes = list(range(len(shape)))
    choices = [axes[: len(grid)], axes[-len(grid) :]]
    if names and set(names) <= set(field.axes):
        choices = [[field.axes.index(name) for name in names]]
    spatial = next((choice for choice in choices if [shape[axis] for axis in choice] == grid), None)
    return spatial and [*spatial, *(axis for axis in axes if axis not in spatial)]


def _rows_without_values(selection: ExportedRows) -> Array:
    """The rows that have no result. They are empty if the field is ragged, and otherwise hold only NaN."""
    store, (field,) = selection.store, selection.fields
    may_be_nan = field.layout != "ragged" and field.dtype.kind in "fc" and field.name in store.catalogue.added

    def has_no_values(row: int) -> bool:
        if may_be_nan:
            return all(np.isnan(slab).all() for slab in _slabs(store, field, row))
        return not math.prod(_shape(store, field, row))

    return np.array(list(filter(has_no_values, _rows(selection))), np.int64)


def _slabs(store: Store, field: Field, row: int) -> Iterator[Array]:
    """The row's values in their stored type and in the file's order, in which x varies fastest."""
    field, order = store.fields[field.name], _order(store, field, row)
    assert order
    if shape_if_large(store, field, row) and (stored := row_in_chunks(store, field, row)):
        in_fortran_order = stored.transposed(order)._replace(reverse=True)
        return in_fortran_order.runs(whole_box(in_fortran_order.shape[::-1]))
    (sample,) = store.dense(field, np.array([row]))
    turned = sample.transpose(order).T
    step = max(1, SLAB_BYTES // turned[0].nbytes)
    return (turned[start:stop] for start, stop in spans(0, len(turned), step))


def _type_in_file(store: Store, field: Field, row: int) -> DType:
    """NIfTI has no booleans and no float16. And many programs cannot read the 64-bit integers that argmax gives."""
    if field.dtype.kind in "iu" and field.dtype.itemsize == 8:
        fits = all((slab.astype(np.int32) == slab).all() for slab in _slabs(store, field, row))
        return np.dtype(np.int32) if fits else field.dtype
    return np.dtype({"bool": "uint8", "float16": "float32"}.get(field.dtype.name, field.dtype.name))


def _header(store: Store, field: Field, row: int) -> Any:
    with needs_extra("nifti"):
        import nibabel

    affine_field, order = _affine_of(store, field), _order(store, field, row)
    assert affine_field and order
    shape = [_shape(store, field, row)[axis] for axis in order]
    header: Any = nibabel.Nifti1Header() if max(shape) <= _LONGEST_IN_VERSION_1 else nibabel.Nifti2Header()
    header.set_data_shape(shape)
    header.set_data_dtype(_type_in_file(store, field, row))
    header.set_data_offset(header.single_vox_offset)
    scaling = store.attributes(field.name)  # a field that was not decoded still has its scale
    header.set_slope_inter(scaling.get("scale_factor", 1), scaling.get("add_offset", 0))

    affine, described = store.dense(affine_field, np.array([row]))[0], store.attributes(affine_field.name)
    space = described.get(SPACE, "aligned")
    header.set_xyzt_units(described.get(LENGTH_UNIT, "mm"))
    header.set_sform(affine, space)
    header["pixdim"][1:4] = np.linalg.norm(affine[:3, :3], axis=0)
    try:
        with np.errstate(all="ignore"):
            header.set_qform(affine, space, strip_shears=False)
    # A qform cannot express shear, and a wrong one is worse than none.
    except nibabel.spatialimages.HeaderDataError:
        header.set_qform(None)
    return header


def parts_of_file(selection: ExportedRows, description: bytes = b"") -> Iterator[Any]:
    store, (field,), (row,) = selection.store, selection.fields, _rows(selection)
    header = _header(store, field, row)
    header["descrip"] = description
    yield header.binaryblock.ljust(header.single_vox_offset, b"\0")
    for slab in _slabs(store, field, row):
        yield as_bytes(slab.astype(header.get_data_dtype(), copy=False)).data


def _write(selection: ExportedRows, file: IO[bytes]) -> None:
    file.writelines(parts_of_file(selection, BLANK_MARK))


FORMAT = ExportFormat(_obstacle, _write, holds_one_field=True, rows_without_values=_rows_without_values)
