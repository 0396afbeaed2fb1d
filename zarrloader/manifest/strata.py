"""Finds the strata of ``split(stratify=...)``: the classes whose shares are kept in every split.

A field of measurements, such as prices, has no classes, so its quantiles are used.
"""

from __future__ import annotations

import numpy as np

from zarrloader.arrays import Array
from zarrloader.manifest.labels import Labels, combined, read_classes, read_labels
from zarrloader.manifest.model import Rule, field_names
from zarrloader.store.store import Store

# These two decide the draw, so they never change. Quartiles and deciles end where some of twenty quantiles do.
_QUANTILES = 20
_FEWEST_ROWS_IN_QUANTILE = 10
#: Floats are classes if every value has this many rows, or if they are whole and the values have so many on average.
_ROWS_IN_CLASS = 10


def is_measurement(store: Store, name: str) -> bool:
    """Whether a field of floats holds measurements.

    MATLAB and pandas keep classes as floats too, so the values decide.
    """
    field = store.field(name)
    if field.dtype.kind != "f" or field.shape not in ((), (1,)):
        return False
    labels = read_labels(store, name)
    is_known = ~np.isnan(labels.values)
    values, sizes = labels.values[is_known], np.bincount(labels.codes, minlength=len(labels))[is_known]
    if not len(sizes) or sizes.min() >= _ROWS_IN_CLASS:
        return False
    return bool((values != np.round(values)).any() or sizes.mean() < _ROWS_IN_CLASS)


def read_strata(store: Store, rule: Rule, measured: Array) -> Labels:
    """The stratum of every row.

    Quantiles are computed from the rows in the mask ``measured``, which begins at row 0.
    """
    if not rule.stratify:
        return read_classes(store, None)
    parts = {name: read_labels(store, name) for name in field_names(rule.stratify)}
    return combined(
        [_quantiles(labels, measured) if name in (rule.quantiles or ()) else labels for name, labels in parts.items()]
    )


def _quantiles(labels: Labels, measured: Array) -> Labels:
    """Equal values share a quantile. Missing values are a class of their own, after the last."""
    is_missing = labels.values != labels.values
    sizes = np.bincount(labels.codes[: len(measured)][measured], minlength=len(labels)) * ~is_missing
    total = max(1, int(sizes.sum()))
    count = max(1, min(_QUANTILES, total // _FEWEST_ROWS_IN_QUANTILE))
    rows_below = np.cumsum(sizes) - sizes
    quantiles = np.where(is_missing, count, np.minimum(rows_below * count // total, count - 1))
    return Labels(quantiles.astype(np.uint8)[labels.codes], np.arange(count + 1))
