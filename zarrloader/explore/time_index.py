"""Selecting rows by their times, which may repeat, lie in any order, or be missing."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.core.indexing import IndexSelResult
from xarray.indexes import PandasIndex


def with_time_indexes(dataset: xr.Dataset, names: Iterable[str]) -> xr.Dataset:
    for name in names:
        times = pd.Index(dataset.variables[name].values)
        is_plain = times.is_monotonic_increasing and times.is_unique
        # xarray aligns only indexes of one class, so its own is used wherever it does the job.
        dataset = dataset.set_xindex(name, PandasIndex if is_plain else RowTimes)
    return dataset


class RowTimes(PandasIndex):
    """Chooses among the distinct times in ascending order, and gives all the rows that have the chosen ones."""

    def sel(self, labels: dict[Any, Any], method: Any = None, tolerance: Any = None) -> IndexSelResult:
        if self.index.is_monotonic_increasing and self.index.is_unique:
            return super().sel(labels, method, tolerance)
        codes, distinct = self.index.factorize(sort=True)
        (label,) = labels.values()
        if np.asarray(label).dtype == bool:
            return super().sel(labels, method, tolerance)
        chosen = PandasIndex(distinct, self.dim, self.coord_dtype).sel(labels, method, tolerance).dim_indexers[self.dim]
        wanted = np.arange(len(distinct))[chosen if isinstance(chosen, slice) else np.asarray(chosen)]
        return IndexSelResult({self.dim: np.flatnonzero(np.isin(codes, wanted))})
