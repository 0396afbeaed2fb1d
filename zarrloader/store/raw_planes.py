"""Rewrites a Blosc chunk so that it is a little larger, and much faster to decode.

Blosc shuffles each block of a chunk into planes: one with the first byte of every value, one with the second, and so
on. If LZ4 barely shrinks a plane, as with the middle bytes of floats, decoding it takes thousands of short copies.
Blosc's format allows any plane to be stored raw, so we store those planes raw.
"""

from __future__ import annotations

import struct
from itertools import accumulate
from typing import Any

import numpy as np

_HEADER = struct.Struct("<2sBBIII")
_NUMBER = struct.Struct("<I")
#: The flags of a chunk that is LZ4, shuffled by byte, and split into planes.
_IN_PLANES = 0x21
#: A chunk may grow by this share of its compressed size.
_MOST_GROWTH = 0.095
#: A plane stays compressed if LZ4 has shrunk it to this share or less.
_GOOD_SHARE = 0.5
#: A shorter plane is decoded in less time than it takes to examine it here.
_SHORTEST_PLANE = 4096


def with_raw_planes(chunk: bytes, raw: Any) -> bytes:
    """The chunk with its least compressed planes stored raw, as far as ``_MOST_GROWTH`` allows.

    ``raw`` is its content.
    """
    versions, flags, width, size, block_bytes, _ = _HEADER.unpack_from(chunk)
    plane_bytes = block_bytes // width
    if flags != _IN_PLANES or plane_bytes < _SHORTEST_PLANE:
        return chunk
    whole_blocks, blocks = size // block_bytes, -(-size // block_bytes)
    first_start = at = _HEADER.size + blocks * _NUMBER.size
    #: The stored planes, each with its length in front.
    planes: list[Any] = []
    for _ in range(whole_blocks * width):
        planes.append(memoryview(chunk)[at : at + _NUMBER.size + _NUMBER.unpack_from(chunk, at)[0]])
        at += len(planes[-1])

    values = np.frombuffer(raw, np.uint8, whole_blocks * block_bytes).reshape(whole_blocks, plane_bytes, width)
    growth = 0
    for number in sorted(range(len(planes)), key=lambda number: -len(planes[number])):
        saved = _NUMBER.size + plane_bytes - len(planes[number])
        if saved >= (1 - _GOOD_SHARE) * plane_bytes or growth + saved > _MOST_GROWTH * len(chunk):
            break
        if saved:
            block, byte = divmod(number, width)
            planes[number] = _NUMBER.pack(plane_bytes) + values[block, :, byte].tobytes()
            growth += saved
    if not growth or len(chunk) + growth > size:  # Blosc promises that no chunk outgrows its values
        return chunk
    starts = list(accumulate(map(len, planes), initial=first_start))[::width][:blocks]
    header = _HEADER.pack(versions, flags, width, size, block_bytes, len(chunk) + growth)
    return b"".join([header, *map(_NUMBER.pack, starts), *planes, memoryview(chunk)[at:]])
