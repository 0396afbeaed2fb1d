"""The column of a field of strings. They are Python objects, so the kernel cannot copy them."""

from __future__ import annotations

import threading

import numpy as np

from zarrloader.arrays import Array
from zarrloader.store.schema import Field
from zarrloader.store.store import Store


class TextColumn:
    def __init__(self, store: Store, field: Field) -> None:
        self.field = field
        self.reader = store.arrays[field.name]
        self.row_bytes = store.row_bytes(field)
        self._lock = threading.Lock()
        self._keeps = False
        self._kept_rows: Array | None = None
        self._kept_values: Array | None = None

    def keep(self, rows: Array | None) -> None:
        """Read these ascending rows, or all, only once. No others will be asked for."""
        self._keeps = True
        self._kept_rows = rows

    def take(self, rows: Array) -> Array:
        if not self._keeps:
            return self.reader.take(rows)
        kept = self._kept_rows
        with self._lock:
            if self._kept_values is None:
                self._kept_values = self.reader.slice() if kept is None else self.reader.take(kept)
        return self._kept_values[rows if kept is None else np.searchsorted(kept, rows)]
