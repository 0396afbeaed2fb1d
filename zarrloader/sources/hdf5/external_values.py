"""Describes the datasets whose values lie in other files: virtual datasets, and datasets with external storage."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import h5py
import numpy as np

from zarrloader.sources.dense import Concatenated, Stored
from zarrloader.sources.extent import Extent
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.hdf5.describe import is_as_in_numpy
from zarrloader.sources.hdf5.linked import LinkedArray, find_target
from zarrloader.sources.hdf5.unreadable import StoppingReason, UnreadableArray
from zarrloader.sources.hdf5.virtual import (
    AxisSelection,
    Hyperslab,
    VirtualDataset,
    VirtualMapping,
    long_axes,
    mapped_values,
)
from zarrloader.sources.protocol import Data, ExternalArray, Unwritten
from zarrloader.sources.values import as_field_dtype, byte_count

_COPY_IT = "Copy its values into an ordinary dataset with h5py"
#: How a virtual dataset names its own file.
_SAME_FILE = "."


class ArrayLookup(NamedTuple):
    """The result of looking up an array in an HDF5 file."""

    #: The array, or a text that says why it cannot be read.
    data: Data | str
    #: The arrays of other files that it uses.
    parts: tuple[ExternalArray, ...] = ()
    unwritten: Unwritten | None = None


class _UnreadDataset(Exception):
    """Says why a dataset is not read. The message completes a sentence that begins with the dataset's name."""


def has_external_values(settings: Any) -> bool:
    return settings.get_layout() == h5py.h5d.VIRTUAL or bool(settings.get_external_count())


def describe_external_values(
    file: OpenSource, dataset: Any, settings: Any, path: str, find: Callable[[Source, str], ArrayLookup]
) -> ArrayLookup:
    """Describe a dataset that ``has_external_values``. ``find`` looks up a dataset in another file, or in this one."""
    virtual = settings.get_layout() == h5py.h5d.VIRTUAL
    # This check comes first, because HDF5 would open the other files to find the shape of such a dataset.
    if virtual and _is_open_ended(settings):
        return ArrayLookup(
            StoppingReason(f"it is a virtual dataset that grows with its parts, which is not read. {_COPY_IT}")
        )
    if not dataset.shape or not math.prod(dataset.shape):
        return ArrayLookup("it is empty, or a single value in another file")
    try:
        return _virtual(file, dataset, settings, find) if virtual else _external(file, dataset, settings)
    except _UnreadDataset as refusal:
        return ArrayLookup(UnreadableArray(dataset.shape, as_field_dtype(dataset.dtype.base), f"{path} {refusal}"))


def _target(file: OpenSource, written: str) -> Source:
    target = find_target(file.source, written)
    if isinstance(target, str):
        raise _UnreadDataset(f"keeps its values in {target}")
    return target


def _external(file: OpenSource, dataset: Any, settings: Any) -> ArrayLookup:
    """Describe external storage, in which the values are raw bytes in ranges of one or more files."""
    shape, stored = dataset.shape, dataset.dtype
    row_bytes = byte_count(shape[1:], stored)
    left = shape[0] * row_bytes
    ranges: list[LinkedArray] = []
    for number in range(settings.get_external_count()):
        name, offset, size = settings.get_external(number)
        size = min(size, left)
        if not size:
            continue
        target = _target(file, os.fsdecode(name))
        if size % row_bytes or not is_as_in_numpy(dataset.get_type(), stored):
            raise _UnreadDataset(f"keeps values other than whole rows of numbers in {target.url}. {_COPY_IT}")
        if offset + size > target.size:
            raise _UnreadDataset(
                f"needs {offset + size:,} bytes of {target.url}, which has {target.size:,}. Restore it"
            )
        whole = Extent(0, target.size, target.size)
        ranges.append(LinkedArray(target, Stored(whole, offset, (size // row_bytes, *shape[1:]), stored)))
        left -= size
    data = ranges[0] if len(ranges) == 1 else Concatenated(ranges, stacked=False)
    return ArrayLookup(data, tuple(ExternalArray(each.target, "") for each in ranges))


def _is_open_ended(settings: Any) -> bool:
    """Whether a virtual dataset has an unlimited selection, so that it grows with the files that it names."""
    spaces = (settings.get_virtual_vspace(number) for number in range(settings.get_virtual_count()))
    regular = [space for space in spaces if _is_regular(space)]
    return any(h5py.h5s.UNLIMITED in numbers for space in regular for numbers in space.get_regular_hyperslab())


def _is_regular(space: Any) -> bool:
    return space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()


def _virtual(file: OpenSource, dataset: Any, settings: Any, find: Callable[[Source, str], ArrayLookup]) -> ArrayLookup:
    shape, dtype = dataset.shape, as_field_dtype(dataset.dtype)
    mappings: list[VirtualMapping] = []
    parts: list[ExternalArray] = []
    unwritten = None
    for number in range(settings.get_virtual_count()):
        # A per cent sign is doubled, since a single one begins a pattern.
        written = settings.get_virtual_filename(number).replace("%%", "%")
        path = settings.get_virtual_dsetname(number).replace("%%", "%").strip("/")
        target = file.source if written == _SAME_FILE else _target(file, written)
        found = find(target, path)
        if isinstance(found.data, str):
            raise _UnreadDataset(f"keeps its values in {path} of {target.url}, but {found.data}")
        mapping = VirtualMapping(
            target,
            found.data,
            _selection(settings.get_virtual_srcspace(number), found.data.shape),
            _selection(settings.get_virtual_vspace(number), shape),
        )
        _check_mapped(mapping, dataset, f"{path} of {target.url}")
        mappings.append(mapping)
        parts += [ExternalArray(target, path), *found.parts]
        unwritten = unwritten or found.unwritten

    fill = np.zeros(1, dtype if dtype.kind in "biufc" else np.uint8)
    if dtype.kind in "biufc" and settings.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
        settings.get_fill_value(fill)
    if (unmapped := math.prod(shape) - mapped_values(mappings)) > 0:
        rows = max((mapping.place[0].stop for mapping in mappings), default=0)
        how_much = f"{unmapped:,} of its {math.prod(shape):,} values"
        unwritten = Unwritten(how_much, str(fill[0]), rows if rows < shape[0] else None)
    others = (part for part in parts if part.url != file.source.url)
    return ArrayLookup(VirtualDataset(shape, dtype, fill[0], mappings), tuple(dict.fromkeys(others)), unwritten)


def _selection(space: Any, shape: tuple[int, ...]) -> Hyperslab:
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return tuple(AxisSelection(0, 1, 1, length) for length in shape)
    if not _is_regular(space):
        raise _UnreadDataset(f"is a virtual dataset of irregular selections, which is not read. {_COPY_IT}")
    return tuple(AxisSelection(*numbers) for numbers in zip(*space.get_regular_hyperslab()))


def _check_mapped(mapping: VirtualMapping, dataset: Any, where: str) -> None:
    """Refuse a mapping whose source dataset has another shape or kind of type than the virtual dataset expects."""
    shape = mapping.data.shape
    taken, placed = ([each[axis].length for axis in long_axes(each)] for each in (mapping.taken, mapping.place))
    inside = len(mapping.taken) == len(shape) and all(0 < each.stop <= most for each, most in zip(mapping.taken, shape))
    if not inside or math.prod(taken) != math.prod(placed):
        raise _UnreadDataset(f"expects another shape than {shape} of {where}. Restore that file")
    if taken != placed:
        raise _UnreadDataset(f"is a virtual dataset that reshapes {where}, which is not read. {_COPY_IT}")
    dtypes = mapping.data.dtype, as_field_dtype(dataset.dtype)
    if dtypes[0] != dtypes[1] and not all(dtype.kind in "biuf" for dtype in dtypes):
        raise _UnreadDataset(f"is a virtual dataset of another type than {where}, which is not read. {_COPY_IT}")
