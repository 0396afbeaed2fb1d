"""Recognise HDF5 without loading h5py."""

from __future__ import annotations

from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Contents, Format

SIGNATURE = b"\x89HDF\r\n\x1a\n"
#: The signature follows a user block, whose size is zero or a power of two from 512 on.
_USER_BLOCK_SIZES = (0, 512, 1024, 2048, 4096)


def _recognises(head: bytes) -> bool:
    return any(head.startswith(SIGNATURE, size) for size in _USER_BLOCK_SIZES)


def _read_header(file: OpenSource) -> Contents:
    from zarrloader.sources.hdf5 import dialects

    return dialects.read_header(file)


_EXTENSIONS = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".loom", ".nc", ".nc4", ".netcdf")
FORMAT = Format("HDF5", _EXTENSIONS, _recognises, _read_header)
