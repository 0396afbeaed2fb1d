"""Describe the datasets whose values lie in other files: virtual ones, and those with external storage."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import h5py
import numpy as np

from zarrloader.sources.dense import Joined, Stored
from zarrloader.sources.extent import Extent
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.hdf5.describe import is_as_in_numpy
from zarrloader.sources.hdf5.linked import Linked, find_target
from zarrloader.sources.hdf5.obstacles import Needed, Unreadable
from zarrloader.sources.hdf5.virtual import Piece, Selection, Stripes, Virtual, long_axes, mapped_values
from zarrloader.sources.protocol import Data, Part, Unwritten
from zarrloader.sources.values import byte_count, plain_dtype

_COPY_IT = "Copy its values into an ordinary dataset with h5py"
#: How a virtual dataset names its own file.
_SAME_FILE = "."


class Found(NamedTuple):
    """An array or the reason why there is none, with what was learnt on the way."""

    data: Data | str
    parts: tuple[Part, ...] = ()
    unwritten: Unwritten | None = None


class _Refusal(Exception):
    """Completes a sentence that begins with the dataset's name."""


def lies_elsewhere(settings: Any) -> bool:
    return settings.get_layout() == h5py.h5d.VIRTUAL or bool(settings.get_external_count())


def describe_elsewhere(
    file: OpenSource, dataset: Any, settings: Any, path: str, find: Callable[[Source, str], Found]
) -> Found:
    """``find`` describes a dataset of another file, or of this one."""
    virtual = settings.get_layout() == h5py.h5d.VIRTUAL
    # Checked first: asked for the shape of such a dataset, HDF5 would open the files that it names.
    if virtual and _is_open_ended(settings):
        return Found(Needed(f"it is a virtual dataset that grows with its parts, which is not read. {_COPY_IT}"))
    if not dataset.shape or not math.prod(dataset.shape):
        return Found("it is empty, or a single value in another file")
    try:
        return _virtual(file, dataset, settings, find) if virtual else _external(file, dataset, settings)
    except _Refusal as refusal:
        return Found(Unreadable(dataset.shape, plain_dtype(dataset.dtype.base), f"{path} {refusal}"))


def _target(file: OpenSource, written: str) -> Source:
    target = find_target(file.source, written)
    if isinstance(target, str):
        raise _Refusal(f"keeps its values in {target}")
    return target


def _external(file: OpenSource, dataset: Any, settings: Any) -> Found:
    """Raw bytes, in one stretch of a file after another."""
    shape, stored = dataset.shape, dataset.dtype
    row_bytes = byte_count(shape[1:], stored)
    left = shape[0] * row_bytes
    stretches: list[Linked] = []
    for number in range(settings.get_external_count()):
        name, offset, size = settings.get_external(number)
        size = min(size, left)
        if not size:
            continue
        target = _target(file, os.fsdecode(name))
        if size % row_bytes or not is_as_in_numpy(dataset.get_type(), stored):
            raise _Refusal(f"keeps values other than whole rows of numbers in {target.url}. {_COPY_IT}")
        if offset + size > target.size:
            raise _Refusal(f"needs {offset + size:,} bytes of {target.url}, which has {target.size:,}. Restore it")
        whole = Extent(0, target.size, target.size)
        stretches.append(Linked(target, Stored(whole, offset, (size // row_bytes, *shape[1:]), stored)))
        left -= size
    data = stretches[0] if len(stretches) == 1 else Joined(stretches, stacked=False)
    return Found(data, tuple(Part(stretch.target, "") for stretch in stretches))


def _is_open_ended(settings: Any) -> bool:
    spaces = (settings.get_virtual_vspace(number) for number in range(settings.get_virtual_count()))
    regular = [space for space in spaces if _is_regular(space)]
    return any(h5py.h5s.UNLIMITED in numbers for space in regular for numbers in space.get_regular_hyperslab())


def _is_regular(space: Any) -> bool:
    return space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()


def _virtual(file: OpenSource, dataset: Any, settings: Any, find: Callable[[Source, str], Found]) -> Found:
    shape, dtype = dataset.shape, plain_dtype(dataset.dtype)
    pieces: list[Piece] = []
    parts: list[Part] = []
    unwritten = None
    for number in range(settings.get_virtual_count()):
        # A per cent sign is doubled, since a single one begins a pattern.
        written = settings.get_virtual_filename(number).replace("%%", "%")
        path = settings.get_virtual_dsetname(number).replace("%%", "%").strip("/")
        target = file.source if written == _SAME_FILE else _target(file, written)
        found = find(target, path)
        if isinstance(found.data, str):
            raise _Refusal(f"keeps its values in {path} of {target.url}, but {found.data}")
        piece = Piece(
            target,
            found.data,
            _selection(settings.get_virtual_srcspace(number), found.data.shape),
            _selection(settings.get_virtual_vspace(number), shape),
        )
        _check_piece(piece, dataset, f"{path} of {target.url}")
        pieces.append(piece)
        parts += [Part(target, path), *found.parts]
        unwritten = unwritten or found.unwritten

    fill = np.zeros(1, dtype if dtype.kind in "biufc" else np.uint8)
    if dtype.kind in "biufc" and settings.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
        settings.get_fill_value(fill)
    if (unmapped := math.prod(shape) - mapped_values(pieces)) > 0:
        rows = max((piece.place[0].stop for piece in pieces), default=0)
        how_much = f"{unmapped:,} of its {math.prod(shape):,} values"
        unwritten = Unwritten(how_much, str(fill[0]), rows if rows < shape[0] else None)
    others = (part for part in parts if part.url != file.source.url)
    return Found(Virtual(shape, dtype, fill[0], pieces), tuple(dict.fromkeys(others)), unwritten)


def _selection(space: Any, shape: tuple[int, ...]) -> Selection:
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return tuple(Stripes(0, 1, 1, length) for length in shape)
    if not _is_regular(space):
        raise _Refusal(f"is a virtual dataset of irregular selections, which is not read. {_COPY_IT}")
    return tuple(Stripes(*numbers) for numbers in zip(*space.get_regular_hyperslab()))


def _check_piece(piece: Piece, dataset: Any, where: str) -> None:
    shape = piece.data.shape
    taken, placed = ([each[axis].length for axis in long_axes(each)] for each in (piece.taken, piece.place))
    inside = len(piece.taken) == len(shape) and all(0 < each.stop <= most for each, most in zip(piece.taken, shape))
    if not inside or math.prod(taken) != math.prod(placed):
        raise _Refusal(f"expects another shape than {shape} of {where}. Restore that file")
    if taken != placed:
        raise _Refusal(f"is a virtual dataset that reshapes {where}, which is not read. {_COPY_IT}")
    dtypes = piece.data.dtype, plain_dtype(dataset.dtype)
    if dtypes[0] != dtypes[1] and not all(dtype.kind in "biuf" for dtype in dtypes):
        raise _Refusal(f"is a virtual dataset of another type than {where}, which is not read. {_COPY_IT}")
