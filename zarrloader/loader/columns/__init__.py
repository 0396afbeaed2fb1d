"""How a field gets from the store into a window, and from there into batches.

A new layout is a module here and an entry in ``_LOADING``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from zarrloader.loader.columns import dense, sparse
from zarrloader.loader.columns.base import BUFFERS, Column, ColumnPlan, Holding, WindowRows
from zarrloader.store.layouts import DenseLayout, Layout, SparseLayout, TextLayout, layout_of
from zarrloader.store.schema import Field
from zarrloader.store.store import Store

__all__ = ["BUFFERS", "Column", "ColumnPlan", "WindowRows", "expanded_bytes", "make_columns"]

#: The most that a loader spends on holding small fields whole: a quarter of a default window.
_HELD_BYTES = 64 << 20


class _Loading(NamedTuple):
    choose_column: Callable[[Store, Field, Holding], Column]
    expanded_bytes: Callable[[Field], int]


_LOADING: dict[type[Layout], _Loading] = {
    DenseLayout: _Loading(dense.choose_column, dense.expanded_bytes),
    TextLayout: _Loading(dense.choose_column, dense.expanded_bytes),
    SparseLayout: _Loading(sparse.SparseColumn, sparse.expanded_bytes),
}


def _loading(field: Field) -> _Loading:
    return _LOADING[type(layout_of(field))]


def make_columns(store: Store, fields: Sequence[Field], world_size: int) -> dict[str, Column]:
    holding = Holding(store, world_size, _HELD_BYTES)
    smallest_first = sorted(fields, key=store.row_bytes)  # so that as many as possible are held
    columns = {field.name: _loading(field).choose_column(store, field, holding) for field in smallest_first}
    return {field.name: columns[field.name] for field in fields}


def expanded_bytes(field: Field) -> int:
    """The new memory that a gathered row needs to become part of a dense batch."""
    return _loading(field).expanded_bytes(field)
