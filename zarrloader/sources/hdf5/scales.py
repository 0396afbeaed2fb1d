"""HDF5's dimension scales, in which NetCDF4 keeps its dimensions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import h5py

from zarrloader.sources.protocol import Variable

_NETCDF_NUMBER = "_Netcdf4Dimid"
SCALE_ATTRIBUTES = frozenset({"CLASS", "NAME", "DIMENSION_LIST", _NETCDF_NUMBER})
#: How NetCDF marks the empty dataset that stands for a dimension without coordinates.
_BARE_DIMENSION = "This is a netCDF dimension but not"


def is_bare_dimension(attributes: Mapping[str, Any]) -> bool:
    return str(attributes.get("NAME")).startswith(_BARE_DIMENSION)


class Scales:
    """Is shown every dataset of a file, and then knows their dimensions."""

    def __init__(self) -> None:
        self.unlimited: set[str] = set()
        #: NetCDF before 4.4.1 left no mark on the file itself.
        self.are_netcdf = False
        #: Scales are known by their objects' hashes, because asking HDF5 for a path makes it search the file.
        self._names: dict[int, str] = {}
        self._attached: dict[str, list[int]] = {}

    def add(self, path: str, dataset: Any, attributes: Mapping[str, Any]) -> None:
        if str(attributes.get("CLASS")) == "DIMENSION_SCALE" and dataset.ndim:
            self._names[hash(dataset.id)] = path
            self._attached[path] = [hash(dataset.id)]
            self.are_netcdf |= _NETCDF_NUMBER in attributes
            if dataset.maxshape[0] is None:
                self.unlimited.add(path)
        elif "DIMENSION_LIST" in attributes:
            try:
                targets = [h5py.h5r.dereference(scales[0], dataset.id) for scales in attributes["DIMENSION_LIST"]]
            except (LookupError, ValueError, TypeError, OSError, RuntimeError):
                return  # an axis has no scale, or the dataset was copied here without it
            self._attached[path] = [hash(target) for target in targets]

    def of(self, variable: Variable) -> tuple[str, ...]:
        """Empty unless every axis has a scale."""
        names = tuple(self._names.get(scale, "") for scale in self._attached.get(variable.name, ()))
        return names if all(names) and len(names) == len(variable.data.shape) else ()
