"""Recognises HDF5 files for ``registry``, without the slow import of h5py."""

from __future__ import annotations

from zarrloader.sources.file import OpenSource

SIGNATURE = b"\x89HDF\r\n\x1a\n"
EXTENSIONS = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".loom", ".nc", ".nc4", ".netcdf")
#: A file may have a user block of any bytes before its signature. The block's size is 0 or a power of two from 512 on.
#: With these sizes, the signature lies within ``HEAD_BYTES``.
_USER_BLOCK_SIZES = (0, 512, 1024, 2048, 4096)


def recognises(head: bytes) -> bool:
    return any(head.startswith(SIGNATURE, size) for size in _USER_BLOCK_SIZES)


def follows_large_user_block(file: OpenSource) -> bool:
    """Whether HDF5's signature comes after a larger user block. This is tried only if no format recognises the file."""
    size = 2 * _USER_BLOCK_SIZES[-1]
    while size + len(SIGNATURE) <= file.size:
        if file.bytes(size, len(SIGNATURE)) == SIGNATURE:
            return True
        size *= 2
    return False
