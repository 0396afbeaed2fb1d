"""NumPy's ``.npy``, also with several arrays saved one after another."""

from __future__ import annotations

import ast
import io
import math
import pickletools
import re
from functools import lru_cache

import numpy as np

from zarrloader.arrays import DType
from zarrloader.sources.dense import Joined, Stored, members
from zarrloader.sources.file import Extent, OpenSource
from zarrloader.sources.protocol import MOST_AXES, MOST_ELEMENTS, Contents, Data, Skipped, Variable

MAGIC = b"\x93NUMPY"
PICKLED = "it holds pickled Python objects, which are never loaded; save it as numbers or fixed-width text"
_MOST_HEADER = 1 << 20


@lru_cache(64)
def _parse(header: bytes, encoding: str) -> tuple[tuple[int, ...], DType, bool]:
    text = header.decode(encoding)
    # Python 2 wrote long integers with a suffix.
    text = re.sub(r"('shape'\s*:\s*)(\([^)]*\))", lambda match: match[1] + match[2].replace("L", ""), text)
    try:
        fields = ast.literal_eval(text.strip())
    except MemoryError:  # how the parser reports deep nesting
        raise ValueError("the header is nested too deeply") from None
    shape, fortran = tuple(fields["shape"]), fields["fortran_order"]
    dtype = np.lib.format.descr_to_dtype(fields["descr"])
    sound = len(shape) <= MOST_AXES and all(type(length) is int and length >= 0 for length in shape)
    if not sound or type(fortran) is not bool or dtype.shape:
        raise ValueError(f"impossible shape {str(shape)[:60]}")
    return shape, dtype, fortran


def read_array(file: OpenSource, extent: Extent, start: int) -> tuple[Stored | None, int]:
    """The array at ``start``, and where it ends. For pickled objects: None, and where the pickle begins."""
    lead = file.read(extent, start, 10).tobytes()
    if lead[:6] != MAGIC or lead[6] not in (1, 2, 3):
        raise file.damaged(f"what it holds at byte {start:,} is not a NumPy array")
    if lead[6] > 1:
        lead += file.read(extent, start + 10, 2).tobytes()
    length = int.from_bytes(lead[8:], "little")
    if length > _MOST_HEADER:
        raise file.damaged(f"its header claims {length:,} bytes, and the limit is {_MOST_HEADER:,}")
    header = file.read(extent, start + len(lead), length).tobytes()
    shape, dtype, fortran = _parse(header, "utf-8" if lead[6] == 3 else "latin-1")
    start += len(lead) + length
    if dtype.hasobject:
        return None, start
    size = math.prod(shape) * dtype.itemsize
    if start + size > extent.size or (all(shape) and not dtype.itemsize):
        raise file.damaged(
            f"it is truncated: the header claims {size:,} bytes of data, and {extent.size - start:,} follow"
        )
    return Stored(extent, start, shape, dtype, fortran), start + size


def variables_of(name: str, data: Data, field: str | None = None, bare: bool = False) -> list[Variable]:
    """An array as one variable, or as one for each member if it holds records."""
    if not data.dtype.names:
        return [Variable(name, data, field=field)]
    prefix = "" if bare else f"{name}."
    return [Variable(prefix + member, part, field=member) for member, part in members(data)]


def _pickle_end(file: OpenSource, start: int) -> int:
    """Listing a pickle's opcodes runs none of them."""
    stream = io.BufferedReader(file.file_object())
    stream.seek(start)
    for _ in pickletools.genops(_Bounded(stream, file.size)):  # type: ignore[arg-type]
        pass
    return stream.tell()


class _Bounded:
    def __init__(self, stream: io.BufferedReader, size: int) -> None:
        self._stream, self._size = stream, size
        self.readline = stream.readline

    def read(self, count: int) -> bytes:
        return self._stream.read(min(count, self._size))


def _period(arrays: list[Stored]) -> int:
    """After how many arrays their kinds repeat, as when data and labels are saved batch after batch."""
    kinds = [(array.dtype, array.shape[1:], len(array.shape)) for array in arrays]
    if len(arrays) == 2 and arrays[0].shape == arrays[1].shape:
        return 2
    return next((n for n in range(1, min(len(kinds) // 2, 64) + 1) if kinds[n:] == kinds[:-n]), len(kinds))


def inspect(file: OpenSource) -> Contents:
    contents = Contents("npy")
    arrays: list[Stored] = []
    at = 0
    while at < file.size:
        array, at = read_array(file, file.whole, at)
        if array is None:
            contents.skipped.append(Skipped(f"the array at byte {at:,}", PICKLED))
            at = _pickle_end(file, at)
        else:
            arrays.append(array)
        if len(arrays) + len(contents.skipped) > MOST_ELEMENTS:
            raise file.damaged(f"it holds more than the limit of {MOST_ELEMENTS:,} arrays")
    if not arrays:
        raise file.damaged(PICKLED)
    period = _period(arrays)
    groups = [arrays[number::period] for number in range(period)]
    stacked = any(not group[0].shape for group in groups)  # a scalar label: each save is one sample
    if len(arrays) > period:
        sizes = [[a.shape if stacked else a.shape[0] for a in group] for group in groups]
        if len(arrays) % period or any(size != ([size[0]] * len(size) if stacked else sizes[0]) for size in sizes):
            raise file.damaged(f"its {len(arrays):,} arrays repeat in sets of {period}, but the sets do not match up")
        contents.notices.append(f"Arrays saved batch after batch are joined into {period} variable(s).")
    for number, group in enumerate(groups):
        data = group[0] if len(group) == 1 else Joined(group, stacked)
        field = "xy"[number] if number < 2 else f"y{number}"
        contents.variables += variables_of(str(number), data, field, bare=number == 0)
    _offer_other_reading(contents, arrays, period)
    return contents


def _offer_other_reading(contents: Contents, arrays: list[Stored], period: int) -> None:
    """Arrays that are all alike may be batches of one variable, or inputs and targets in turn."""
    first = arrays[0]
    if first.dtype.names or not first.shape or len(arrays) % 2:
        return
    if period == 2 == len(arrays) and (first.dtype, first.shape) == (arrays[1].dtype, arrays[1].shape):
        contents.variables.append(Variable("0::1", Joined(arrays, False), "hidden"))
        contents.notices.append("Two like arrays are read as x and y. To join them instead: --field x=0::1")
    elif period == 1 and [a.shape for a in arrays[::2]] == [a.shape for a in arrays[1::2]]:
        contents.variables += [Variable(f"{i}::2", Joined(arrays[i::2], False), "hidden") for i in (0, 1)]
        contents.notices.append("If inputs and targets alternate instead: --field x=0::2 --field y=1::2")
