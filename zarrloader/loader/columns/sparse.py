"""The column of compressed sparse rows. They stay sparse until their batch is due."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from zarrloader.arrays import Array
from zarrloader.loader.columns.base import ValueArray
from zarrloader.loader.columns.offsets import OffsetColumn
from zarrloader.rows import Csr, Rows
from zarrloader.store.schema import Field
from zarrloader.store.store import Store

#: SciPy takes no narrower indices.
_INDEX = np.dtype(np.int32)


class SparseColumn(OffsetColumn):
    def __init__(self, store: Store, field: Field) -> None:
        data, indices, indptr = (store.arrays[spec.path] for spec in store.specs(field))
        super().__init__(store, field, [ValueArray(data, field.dtype), ValueArray(indices, _INDEX)], indptr)

    def expect_a_choice(self) -> None:
        """Choosing makes new indices, so until then they can stay as narrow as they are stored."""
        data, (indices, _) = self.arrays
        self.arrays = [data, ValueArray(indices, indices.spec.dtype)]

    def container(self, values: Sequence[Array], offsets: Array | None, rows: Array) -> Rows:
        assert offsets is not None
        data, indices = values
        return Csr(data.view(self.field.dtype), indices.view(self.arrays[1].dtype), offsets, self.field.shape[0])
