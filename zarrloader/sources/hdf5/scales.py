"""Finds the names of datasets' axes from HDF5's dimension scales, in which NetCDF4 keeps its dimensions.

A dimension scale is a dataset, such as ``lat``, that is attached to an axis of other datasets.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from zarrloader.sources.protocol import Variable

_NETCDF_NUMBER = "_Netcdf4Dimid"
#: How NetCDF marks the empty dataset that stands for a dimension without coordinates.
_BARE_DIMENSION = "This is a netCDF dimension but not"


def is_bare_dimension(attributes: Mapping[str, Any]) -> bool:
    return str(attributes.get("NAME")).startswith(_BARE_DIMENSION)


def without_scale_marks(attributes: Mapping[str, Any]) -> Mapping[str, Any]:
    """Leave out the two attributes by which HDF5 marks a dataset as a scale."""
    if not _is_a_scale(attributes):
        return attributes
    return {name: value for name, value in attributes.items() if name not in ("CLASS", "NAME")}


def _is_a_scale(attributes: Mapping[str, Any]) -> bool:
    return str(attributes.get("CLASS")) == "DIMENSION_SCALE"


class Scales:
    """Collects the dimensions of a file. Call ``add`` for every dataset first, and then ask for any variable's."""

    def __init__(self) -> None:
        self.unlimited: set[str] = set()
        #: Whether NetCDF wrote the scales. Before version 4.4.1 it left no other mark on the file.
        self.are_netcdf = False
        #: The path of each scale, by the hash of its object. Asking HDF5 for an object's path would make it search the
        #: file.
        self._names: dict[int, str] = {}
        self._attached: dict[str, list[int | None]] = {}
        self._labels: dict[str, list[Any]] = {}

    def add(self, path: str, dataset: Any, attributes: Mapping[str, Any]) -> None:
        if _is_a_scale(attributes) and dataset.ndim:
            self._names[hash(dataset.id)] = path
            self._attached[path] = [hash(dataset.id)]
            self.are_netcdf |= _NETCDF_NUMBER in attributes
            if dataset.maxshape[0] is None:
                self.unlimited.add(path)
        elif isinstance(attached := attributes.get("DIMENSION_LIST"), np.ndarray):
            self._attached[path] = [_first_of(scales, dataset) for scales in np.atleast_1d(attached)]
        if "DIMENSION_LABELS" in attributes:
            self._labels[path] = np.ravel(attributes["DIMENSION_LABELS"]).tolist()

    def of(self, variable: Variable) -> tuple[str, ...]:
        """The path of the scale of each axis. The result is empty unless every axis has a scale."""
        names = self._scales_of(variable)
        return tuple(names) if all(names) else ()

    def labels_of(self, variable: Variable) -> tuple[str, ...]:
        """For each axis, the path of its scale, or else its label, or else "". The result is empty if no axis has a
        name.
        """
        names, labels = self._scales_of(variable), self._labels.get(variable.name, [])
        if len(labels) == len(names):
            names = [name or (label if isinstance(label, str) else "") for name, label in zip(names, labels)]
        return tuple(names) if any(names) else ()

    def _scales_of(self, variable: Variable) -> list[str]:
        names = [self._names.get(scale or 0, "") for scale in self._attached.get(variable.name, ())]
        return names if len(names) == len(variable.data.shape) else [""] * len(variable.data.shape)


def _first_of(scales: Any, dataset: Any) -> int | None:
    """The hash of the first of the scales that are attached to one axis."""
    try:
        return hash(h5py.h5r.dereference(scales[0], dataset.id))
    except (LookupError, ValueError, TypeError, OSError, RuntimeError):
        return None  # the axis has no scale, or the dataset was copied here without it
