"""An xarray index for selecting rows by their times, which may repeat, lie in any order, or be missing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from xarray.core.indexing import IndexSelResult
from xarray.indexes import PandasIndex

from zarrloader.arrays import expand_ranges


class TimeIndex(PandasIndex):
    """Selects among the distinct times in ascending order, and gives all the rows that have the selected times.

    ``swap_dims`` makes the times a dimension without telling their index. xarray's own index would then bring the old
    dimension back, and select nothing. So this index switches to the new dimension as soon as a call mentions it.
    """

    def isel(self, indexers: Mapping[Any, Any]) -> PandasIndex | None:
        return super().isel(indexers) if self.dim in indexers else self._as_dimension().isel(indexers)

    def create_variables(self, variables: Mapping[Any, xr.Variable] | None = None) -> Any:
        name = self.index.name
        if variables and name in variables and variables[name].dims == (name,):
            return self._as_dimension().create_variables(variables)
        return super().create_variables(variables)

    def _as_dimension(self) -> PandasIndex:
        return PandasIndex(self.index, self.index.name, self.coord_dtype)

    def sel(self, labels: dict[Any, Any], method: Any = None, tolerance: Any = None) -> IndexSelResult:
        (label,) = labels.values()
        names_rows = self.index.is_unique and method is None and not isinstance(label, slice)
        rises = self.index.is_unique and self.index.is_monotonic_increasing
        if rises or names_rows or np.asarray(label).dtype == bool:
            return super().sel(labels, method, tolerance)
        codes, distinct = self.index.factorize(sort=True)
        chosen = PandasIndex(distinct, self.dim, self.coord_dtype).sel(labels, method, tolerance).dim_indexers[self.dim]
        if isinstance(chosen, slice) or not np.ndim(chosen):
            rows = np.flatnonzero(np.isin(codes, np.arange(len(distinct))[chosen]))
            is_one = self.index.is_unique and not isinstance(chosen, slice)
            return IndexSelResult({self.dim: rows[0] if is_one else rows})
        # The times of a list come in its order.
        order, wanted = np.argsort(codes, kind="stable"), np.arange(len(distinct))[np.asarray(chosen).ravel()]
        starts, stops = (np.searchsorted(codes[order], wanted, side) for side in ("left", "right"))
        return IndexSelResult({self.dim: order[expand_ranges(starts, stops - starts)]})
