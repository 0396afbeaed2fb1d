"""Describes NumPy's ``.npy`` files.

Calling ``numpy.save`` several times on one open file puts several arrays in it, often inputs and labels batch after
batch. Such arrays are joined into one variable for the inputs and one for the labels.
"""

from __future__ import annotations

import ast
import io
import math
import pickletools
import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import DType
from zarrloader.sources.dense import Concatenated, Stored, variables_of
from zarrloader.sources.extent import Extent
from zarrloader.sources.file import OpenSource
from zarrloader.sources.file_object import FileObject
from zarrloader.sources.numpy.pickled import Pickled
from zarrloader.sources.protocol import HEAD_BYTES, MOST_AXES, MOST_ELEMENTS, Contents, Format, Skipped, Variable

_MAGIC = b"\x93NUMPY"
_VERSIONS = (1, 2, 3)
#: A file begins with the magic, two bytes of version, and the header's length. That length has two bytes in version 1,
#: and four in later versions.
_VERSION_AT = 6
_LENGTH_AT = 8
_SHORT_LEAD = 10
_LONG_LEAD = 12
#: This has room for records with tens of thousands of members.
_MOST_HEADER = 1 << 20
#: A batch is taken to consist of at most this many arrays. Trying every number would take quadratic time.
_MOST_PERIOD = 64


@lru_cache(64)  # the files of a collection mostly have the same header
def _parse(header: bytes, encoding: str) -> tuple[tuple[int, ...], DType, bool]:
    """Parse a header into the shape, the type, and whether the values are in Fortran order."""
    text = header.decode(encoding)
    # Python 2 wrote long integers with a suffix.
    text = re.sub(r"('shape'\s*:\s*)(\([^)]*\))", lambda match: match[1] + match[2].replace("L", ""), text)
    try:
        fields = ast.literal_eval(text.strip())
    except MemoryError:  # how the parser reports deep nesting
        raise ValueError("the header is nested too deeply") from None
    shape, fortran = tuple(fields["shape"]), fields["fortran_order"]
    dtype = np.lib.format.descr_to_dtype(fields["descr"])
    lengths_are_counts = all(type(length) is int and length >= 0 for length in shape)
    if len(shape) > MOST_AXES or not lengths_are_counts or type(fortran) is not bool or dtype.shape:
        raise ValueError(f"impossible shape {str(shape)[:60]}")
    return shape, dtype, fortran


def read_array(file: OpenSource, extent: Extent, start: int) -> tuple[Stored | Pickled, int]:
    """Describe the array at ``start``, and return the offset of its end. For a pickle, that of the pickle's start."""
    lead = file.read(extent, start, _SHORT_LEAD).tobytes()
    version = lead[_VERSION_AT]
    if not lead.startswith(_MAGIC) or version not in _VERSIONS:
        raise file.damaged(f"what it holds at byte {start:,} is not a NumPy array")
    if version > 1:
        lead += file.read(extent, start + _SHORT_LEAD, _LONG_LEAD - _SHORT_LEAD).tobytes()
    length = int.from_bytes(lead[_LENGTH_AT:], "little")
    if _MOST_HEADER < length <= extent.size:
        raise file.unread(
            f"its header has {length:,} bytes, and the limit is {_MOST_HEADER:,}. Save fewer columns in each array"
        )
    header = file.read(extent, start + len(lead), length).tobytes()
    shape, dtype, fortran = _parse(header, "utf-8" if version == 3 else "latin-1")
    start += len(lead) + length
    if dtype.hasobject:
        return Pickled(shape), start
    size = math.prod(shape) * dtype.itemsize
    # Values of no width would let a tiny file claim any number of samples.
    has_empty_values = all(shape) and not dtype.itemsize
    if start + size > extent.size or has_empty_values:
        raise file.damaged(
            f"it is truncated: the header claims {size:,} bytes of data, and {extent.size - start:,} follow"
        )
    return Stored(extent, start, shape, dtype, fortran), start + size


def _pickle_end(file: OpenSource, start: int) -> int:
    """Find where a pickle ends by listing its opcodes, which runs none of them."""
    stream = io.BufferedReader(FileObject(file))
    stream.seek(start)
    for _ in pickletools.genops(_Bounded(stream, file.size)):  # type: ignore[arg-type]
        pass
    return stream.tell()


class _Bounded:
    """A stream that never allocates more than the file holds, whatever length a pickle claims."""

    def __init__(self, stream: io.BufferedReader, size: int) -> None:
        self._stream = stream
        self._size = size
        self.readline = stream.readline

    def read(self, count: int) -> bytes:
        return self._stream.read(min(count, self._size))


def _recognises(head: bytes) -> bool:
    return head.startswith(_MAGIC)


def _read_header(file: OpenSource) -> Contents:
    arrays, skipped = _read_arrays(file)
    period = _period(arrays)
    # Each series becomes one variable. It has that variable's array from every batch.
    all_series = [arrays[number::period] for number in range(period)]
    stacked = any(not series[0].shape for series in all_series)  # a scalar label: each save is one sample
    notices = []
    if len(arrays) > period:
        if len(arrays) % period or not _batches_match(all_series, stacked):
            raise file.unread(
                f"its {len(arrays):,} arrays repeat in sets of {period}, but the sets do not match up. Load them with "
                "numpy.load, one after another, and give them to zl.write"
            )
        notices.append(f"Arrays saved batch after batch are joined into {period} variable(s).")
    variables = []
    for number, series in enumerate(all_series):
        data = series[0] if len(series) == 1 else Concatenated(series, stacked)
        variables += variables_of(str(number), data, _field_name(number), bare=number == 0)
    if other := _other_reading(arrays, period):
        variables += other.variables
        notices.append(other.notice)
    is_short = len(arrays) == 1 and not skipped and arrays[0].offset <= HEAD_BYTES
    return Contents("npy", variables, skipped, notices, header=file.bytes(0, arrays[0].offset) if is_short else b"")


def _read_arrays(file: OpenSource) -> tuple[list[Stored], list[Skipped]]:
    arrays: list[Stored] = []
    skipped: list[Skipped] = []
    at = 0
    while at < file.size:
        array, at = read_array(file, file.whole, at)
        if isinstance(array, Pickled):
            start, at = at, _pickle_end(file, at)
            skipped.append(array.skipped(f"the array at byte {start:,}", at - start))
        else:
            arrays.append(array)
        if len(arrays) + len(skipped) > MOST_ELEMENTS:
            raise file.unread(f"it holds more than the limit of {MOST_ELEMENTS:,} arrays. Save them in several files")
    if not arrays:
        raise file.unread(skipped[0].reason)
    return arrays, skipped


def _period(arrays: list[Stored]) -> int:
    """The number of arrays in one batch, which is the number after which their types and shapes repeat."""
    if len(arrays) == 2 and arrays[0].shape == arrays[1].shape:
        return 2  # two such arrays are more often inputs and targets than two batches
    kinds = [(array.dtype, array.shape[1:], len(array.shape)) for array in arrays]
    longest = min(len(kinds) // 2, _MOST_PERIOD)
    for period in range(1, longest + 1):
        if kinds[period:] == kinds[:-period]:
            return period
    return len(kinds)


def _batches_match(all_series: list[list[Stored]], stacked: bool) -> bool:
    """Whether the series can be joined.

    Stacking needs one shape in each series, and joining one length in each batch.
    """
    if stacked:
        return all(array.shape == series[0].shape for series in all_series for array in series)
    lengths = [[array.shape[0] for array in series] for series in all_series]
    return all(other == lengths[0] for other in lengths)


def _field_name(number: int) -> str:
    """The default names of the fields are x, y, y2, y3 and so on."""
    return "xy"[number] if number < 2 else f"y{number}"


class _OtherReading(NamedTuple):
    variables: list[Variable]
    notice: str


def _other_reading(arrays: list[Stored], period: int) -> _OtherReading | None:
    """Offer the second way to read arrays that are all alike, as hidden variables that ``--field`` can name.

    Such arrays may be batches of one variable, or inputs and targets in turn.
    """
    first = arrays[0]
    if first.dtype.names or not first.shape or len(arrays) % 2:
        return None
    evens, odds = arrays[::2], arrays[1::2]
    if [array.shape for array in evens] != [array.shape for array in odds]:
        return None
    if len(arrays) == 2 and first.dtype == arrays[1].dtype:
        joined = Variable("0::1", Concatenated(arrays, stacked=False), role="hidden")
        return _OtherReading(
            [joined], "Two arrays of one shape are read as x and y. To join them instead: --field x=0::1"
        )
    if period == 1:
        inputs = Variable("0::2", Concatenated(evens, stacked=False), role="hidden")
        targets = Variable("1::2", Concatenated(odds, stacked=False), role="hidden")
        notice = "If inputs and targets alternate instead: --field x=0::2 --field y=1::2"
        return _OtherReading([inputs, targets], notice)
    return None


FORMAT = Format("NumPy", (".npy",), _recognises, _read_header)
