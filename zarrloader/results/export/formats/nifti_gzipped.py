"""Exports to ``.nii.gz``.

Our mark (see ``storage/marks.py``) is a comment in gzip's header, where no checksum covers it. No library writes such a
comment, so we write the header ourselves.
"""

from __future__ import annotations

import struct
from typing import IO

from isal import isal_zlib

from zarrloader.results.export.formats import nifti
from zarrloader.results.export.selection import ExportedRows
from zarrloader.storage.marks import BLANK_MARK

#: The bytes are: gzip's signature, deflate, the flag for a comment, no time, no further flags, and an unknown system.
_HEADER = b"\x1f\x8b\x08\x10\0\0\0\0\0\xff"


def _write(selection: ExportedRows, file: IO[bytes]) -> None:
    file.write(_HEADER + BLANK_MARK + b"\0")
    deflater, crc32, size = isal_zlib.compressobj(wbits=-isal_zlib.MAX_WBITS), 0, 0
    for part in nifti.parts_of_file(selection):
        file.write(deflater.compress(part))
        crc32, size = isal_zlib.crc32(part, crc32), size + len(part)
    file.write(deflater.flush() + struct.pack("<II", crc32, size % 2**32))


FORMAT = nifti.FORMAT._replace(write=_write)
