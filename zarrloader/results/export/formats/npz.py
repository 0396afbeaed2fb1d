"""Exports to NumPy's ``.npz``. A file has an array for each field, and one with the row numbers."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from zarrloader.arrays import Array
from zarrloader.results.export.formats import ExportFormat, npy
from zarrloader.results.export.selection import ROW_FIELD, ExportedRows, is_text, stays_sparse
from zarrloader.storage.marks import BLANK_MARK
from zarrloader.store.schema import Field
from zarrloader.writing.row_hashes import is_missing

#: The arrays from which ``scipy.sparse.load_npz`` makes a matrix.
_SCIPY_NAMES = ("data", "indices", "indptr", "format", "shape")
#: The suffix for the array that says which of a field's texts are missing.
_MISSING = "_missing"


def _obstacle(selection: ExportedRows, field: Field) -> str | None:
    others = [each for each in selection.fields if each != field]
    if _is_a_matrix(selection, field):
        rivals = (each.name for each in others if _is_a_matrix(selection, each) or each.name in _SCIPY_NAMES)
        if rival := next(rivals, None):
            return f"it is sparse, and {rival} needs the same names for its arrays"
    if field.name + _MISSING in (each.name for each in others) and _has_missing_text(selection, field):
        return f"the mask of its missing texts would have the name of the field {field.name}{_MISSING}"
    return npy.obstacle(selection, field)


def _is_a_matrix(selection: ExportedRows, field: Field) -> bool:
    return stays_sparse(field) and not selection.file_for_each_row


def _has_missing_text(selection: ExportedRows, field: Field) -> bool:
    return is_text(field) and selection.survey(field).has_missing


def _write(selection: ExportedRows, file: IO[bytes]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = BLANK_MARK
        for field in [*selection.fields, ROW_FIELD]:
            if _is_a_matrix(selection, field):
                _write_matrix(archive, selection, field)
                continue
            with _member(archive, field.name, compress=field.layout == "sparse" or is_text(field)) as member:
                npy.write_field(member, selection, field)
            if _has_missing_text(selection, field):
                with _member(archive, field.name + _MISSING, compress=True) as member:
                    masks = map(is_missing, selection.values(field))
                    npy.write_array(member, npy.shape_of(selection), np.dtype(bool), masks)


def _member(archive: zipfile.ZipFile, name: str, compress: bool = False) -> IO[bytes]:
    entry = zipfile.ZipInfo(f"{name}.npy")  # its time is a constant, so that the same rows give the same bytes
    entry.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    return archive.open(entry, "w", force_zip64=True)


def _write_matrix(archive: zipfile.ZipFile, selection: ExportedRows, field: Field) -> None:
    nonzeros = selection.nonzeros(field)

    def part(name: str) -> Iterator[Array]:
        return (getattr(rows.native(), name) for rows in selection.rows_of(field))

    arrays = {
        "data": ((nonzeros,), np.dtype(np.float32) if field.dtype == np.float16 else field.dtype, part("data")),
        "indices": ((nonzeros,), np.dtype(np.int32), part("indices")),
        "indptr": ((selection.count + 1,), np.dtype(np.int64), selection.indptr(field)),
        "format": ((), np.dtype("S3"), iter([np.array([b"csr"])])),
        "shape": ((2,), np.dtype(np.int64), iter([np.array([selection.count, *field.shape])])),
    }
    for name, (shape, dtype, portions) in arrays.items():
        with _member(archive, name) as member:
            npy.write_array(member, shape, dtype, portions)


FORMAT = ExportFormat(_obstacle, _write)
