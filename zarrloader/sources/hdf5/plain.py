"""Describes plain HDF5 and NetCDF4 files, in which every dataset is a variable."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import h5py

from zarrloader.arrays import TEXT
from zarrloader.sources.attributes import BOOKKEEPING, OF_THE_FILE, as_shared_json
from zarrloader.sources.dense import RecordMember, variables_of
from zarrloader.sources.hdf5.handles import typed_attributes
from zarrloader.sources.hdf5.scales import Scales, is_bare_dimension, without_scale_marks
from zarrloader.sources.hdf5.strings import BINARY, are_binary, first_rows
from zarrloader.sources.hdf5.tree import Hdf5Tree
from zarrloader.sources.hdf5.unreadable import StoppingReason, UnreadableArray
from zarrloader.sources.hdf5.variable_length import VariableLengthRows, holds_arrays, is_a_list
from zarrloader.sources.netcdf.conventions import DeclaredVariable, interpret
from zarrloader.sources.netcdf.fill_values import pad_to_dimensions, with_default_fill, with_missing_texts
from zarrloader.sources.protocol import Contents, Skipped, Variable

#: Attributes that can be long, and that nothing here needs.
_NEVER_READ = ("REFERENCE_LIST", "_Netcdf4Coordinates")


def recognises(tree: Hdf5Tree) -> bool:
    return True


def read_header(tree: Hdf5Tree) -> Contents:
    format = "netcdf4" if "_NCProperties" in tree.root.attrs else "hdf5"
    scales = Scales()
    declared, skipped = [], []
    for path in tree.walk():
        item = tree.get(path)
        attributes = {} if item is None else typed_attributes(item.id, _NEVER_READ)
        is_bare = is_bare_dimension(attributes)
        if tree.is_own(path) and isinstance(item, h5py.Dataset):
            scales.add(path, item, attributes)
        for found in () if is_bare else _variables(tree, path, item):
            if isinstance(found, Skipped):
                skipped.append(found)
            else:
                declared.append(DeclaredVariable(found, (), attributes))
    declared = [each._replace(dimensions=scales.of(each.variable)) for each in declared]
    labels = {each.variable.name: scales.labels_of(each.variable) for each in declared if not each.dimensions}
    by_path = {each.variable.name: without_scale_marks(each.attributes) for each in declared}
    by_path[OF_THE_FILE] = typed_attributes(tree.root.id, BOOKKEEPING)
    if format == "netcdf4" or scales.are_netcdf:
        declared, never_written = pad_to_dimensions(declared, scales.unlimited)
        declared = list(map(with_default_fill, declared))
        skipped += never_written
    declared = list(map(with_missing_texts, declared))
    return Contents(
        format, interpret(tree.file, declared, scales.unlimited, labels), skipped, attributes=as_shared_json(by_path)
    )


def _variables(tree: Hdf5Tree, path: str, item: Any) -> Iterator[Variable | Skipped]:
    """Yield the variables of one dataset. A dataset of records has several, and binary strings are told from text."""
    data, _, unwritten = tree.find(path, check_unwritten=True)
    is_unusable = isinstance(data, str) or (data.dtype.kind == "V" and not data.dtype.names)
    if is_unusable and not isinstance(data, StoppingReason) and _is_own_list(tree, path, item) and holds_arrays(item):
        yield Variable(path, VariableLengthRows(path, item))
        return
    if isinstance(data, str):
        yield _with_size(Skipped(path, data), item)
        return
    variables = variables_of(path, data)
    has_text = any(variable.data.dtype == TEXT for variable in variables)
    sample = first_rows(item) if has_text and not isinstance(data, UnreadableArray) and _is_here(item) else None
    for variable in variables:
        if sample is None or variable.data.dtype != TEXT or not are_binary(_values_of(variable, sample)):
            yield replace(variable, unwritten=unwritten) if unwritten else variable
        elif variable.data is data and _is_own_list(tree, path, item):
            yield Variable(path, VariableLengthRows(path, item), unwritten=unwritten)
        else:
            shape, strings = variable.data.shape, _values_of(variable, sample)
            yield Skipped(variable.name, BINARY, shape=shape, nbytes=_estimated_bytes(strings, shape))


def _is_own_list(tree: Hdf5Tree, path: str, item: Any) -> bool:
    """Whether the item is a vector whose values lie in this very file, as ``VariableLengthRows`` requires."""
    if not (tree.is_own(path) and isinstance(item, h5py.Dataset) and _is_here(item)):
        return False
    try:
        return is_a_list(item)
    except (TypeError, ValueError):  # NumPy has no type for it
        return False


def _is_here(dataset: Any) -> bool:
    """Whether h5py can read the dataset without opening other files."""
    return not dataset.is_virtual and not dataset.external


def _values_of(variable: Variable, sample: Any) -> Any:
    """Pick a variable's values from some rows of its dataset, which may be records with further members."""
    steps, data = [], variable.data
    while isinstance(data, RecordMember):
        steps.append(data.names)
        data = data.parts[0]
    for name in reversed(steps):
        sample = sample[name]
    return sample


def _with_size(skipped: Skipped, item: Any) -> Skipped:
    """Add the shape and size to a skipped dataset of variable-length rows, because these are often the main data."""
    if not isinstance(item, h5py.Dataset) or not _is_here(item) or not item.shape:
        return skipped
    if item.id.get_type().get_class() != h5py.h5t.VLEN or skipped.reason.startswith("NumPy"):
        return skipped
    try:
        return skipped._replace(shape=item.shape, nbytes=_estimated_bytes(first_rows(item), item.shape))
    except (OSError, TypeError):  # it is skipped anyway, so what keeps it from being read does not matter
        return skipped


def _estimated_bytes(sample: Any, shape: tuple[int, ...]) -> int:
    sizes = [getattr(value, "nbytes", None) or len(value) for value in sample.reshape(-1).tolist()]
    return sum(sizes) * math.prod(shape) // max(1, len(sizes))
