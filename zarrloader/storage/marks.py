"""Marks an exported file as ours, so that a later export may replace it.

A fixed text would not do as the mark. Libraries keep a file's metadata when they save it again, so the text would also
be in a file to which the user has added a day's work. The mark therefore contains a digest of the whole file, and it is
valid only while that digest matches.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import IO

from xxhash import xxh3_128

from zarrloader.arrays import spans

LABEL, _DIGITS = b"zarrloader export ", 32
BLANK_MARK = LABEL + b"0" * _DIGITS
#: The mark lies within this many bytes of the file's end. In Parquet, three bytes for each column follow it.
_TAIL_BYTES = 1 << 20
#: Otherwise the mark lies within this many bytes of the file's start, as it does in NIfTI's header.
HEAD_BYTES = 512
_READ_BYTES = 8 << 20

#: A function that takes an offset and a count, and returns those bytes of a file.
Read = Callable[[int, int], bytes]


def reader_of(file: IO[bytes]) -> Read:
    def read(start: int, count: int) -> bytes:
        file.seek(start)
        return file.read(count)

    return read


def complete_mark(file: IO[bytes]) -> None:
    """Replace the zeros of ``BLANK_MARK`` in a finished file with the file's digest."""
    size, read = file.seek(0, os.SEEK_END), reader_of(file)
    place = _place_of_digits(read, size)
    assert place is not None and read(place, _DIGITS) == b"0" * _DIGITS
    digest = _digest_around(read, size, place)
    file.seek(place)
    file.write(digest)


def is_unchanged_export(read: Read, size: int) -> bool:
    place = _place_of_digits(read, size)
    return place is not None and read(place, _DIGITS) == _digest_around(read, size, place)


def are_equal(one: Read, other: Read, size: int) -> bool:
    return all(one(low, high - low) == other(low, high - low) for low, high in spans(0, size, _READ_BYTES))


def _place_of_digits(read: Read, size: int) -> int | None:
    start = max(0, size - _TAIL_BYTES)
    found = read(start, size - start).rfind(LABEL)
    if found < 0:
        start, found = 0, read(0, min(size, HEAD_BYTES)).find(LABEL)
    return None if found < 0 else start + found + len(LABEL)


def _digest_around(read: Read, size: int, place: int) -> bytes:
    digest = xxh3_128()
    for low, high in (*spans(0, place, _READ_BYTES), *spans(place + _DIGITS, size, _READ_BYTES)):
        digest.update(read(low, high - low))
    return digest.hexdigest().encode()
