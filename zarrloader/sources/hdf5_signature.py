"""Recognise HDF5 without loading h5py."""

from __future__ import annotations

from zarrloader.sources.file import OpenSource

SIGNATURE = b"\x89HDF\r\n\x1a\n"
EXTENSIONS = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".loom", ".nc", ".nc4", ".netcdf")
#: The signature follows a user block, whose size is zero or a power of two from 512 on. These fit in a head.
_USER_BLOCK_SIZES = (0, 512, 1024, 2048, 4096)


def recognises(head: bytes) -> bool:
    return any(head.startswith(SIGNATURE, size) for size in _USER_BLOCK_SIZES)


def follows_large_user_block(file: OpenSource) -> bool:
    """Whether a file that nothing recognises by its head is HDF5 further on."""
    size = 2 * _USER_BLOCK_SIZES[-1]
    while size + len(SIGNATURE) <= file.size:
        if file.bytes(size, len(SIGNATURE)) == SIGNATURE:
            return True
        size *= 2
    return False
