"""How each layout's rows get into batches. A new layout is a module here and an entry in ``_COLUMNS``."""

from __future__ import annotations

from collections.abc import Callable

from zarrloader.loader.columns.base import Column, Extents, ValueArray
from zarrloader.loader.columns.dense import DenseColumn
from zarrloader.loader.columns.ragged import RaggedColumn
from zarrloader.loader.columns.sparse import SparseColumn
from zarrloader.loader.columns.text import TextColumn
from zarrloader.store.layouts import DenseLayout, Layout, RaggedLayout, SparseLayout, TextLayout, layout_of
from zarrloader.store.schema import Field
from zarrloader.store.store import Store

__all__ = ["AnyColumn", "Column", "Extents", "TextColumn", "ValueArray", "column_of"]

AnyColumn = Column | TextColumn

_COLUMNS: dict[type[Layout], Callable[[Store, Field], AnyColumn]] = {
    DenseLayout: DenseColumn,
    SparseLayout: SparseColumn,
    RaggedLayout: RaggedColumn,
    TextLayout: TextColumn,
}


def column_of(store: Store, field: Field) -> AnyColumn:
    return _COLUMNS[type(layout_of(field))](store, field)
