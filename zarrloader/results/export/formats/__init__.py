"""The formats that can be exported to. To add one, write a module with a ``FORMAT``, and add it to ``MODULES``."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import IO, NamedTuple

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.results.export.selection import ExportedRows
from zarrloader.store.schema import Field
from zarrloader.text import listing

#: The module for each file ending. It is imported only when it is needed, since its library may be slow to import.
MODULES = {
    ".parquet": "parquet",
    ".csv": "csv",
    ".npy": "npy",
    ".npz": "npz",
    ".h5ad": "h5ad",
    ".nc": "netcdf",
    ".nii": "nifti",
    ".nii.gz": "nifti_gzipped",
}


class ExportFormat(NamedTuple):
    """What a format's module provides as its ``FORMAT``."""

    #: A function that says why the format cannot hold a field, as in "it has complex numbers". It returns None if the
    #: format can.
    obstacle: Callable[[ExportedRows, Field], str | None]
    #: A function that fills an empty file. It may seek in the file and read from it.
    write: Callable[[ExportedRows, IO[bytes]], None]
    #: Whether ``write`` puts ``BLANK_MARK`` near the start or the end of the file.
    has_mark: bool = True
    holds_one_field: bool = False
    holds_statics: bool = False
    #: For a format that cannot express a missing value: a function that gives the rows without one. They get no file.
    rows_without_values: Callable[[ExportedRows], Array] | None = None


def ending_of(path: str) -> str:
    ending = next((ending for ending in MODULES if path.lower().endswith(ending)), None)
    if ending is None:
        raise UsageError(f"The name {path!r} does not tell the format. Let it end in one of {listing(MODULES)}.")
    return ending


def format_of(ending: str) -> ExportFormat:
    return import_module(f"{__name__}.{MODULES[ending]}").FORMAT
