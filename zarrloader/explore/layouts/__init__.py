"""What statistics and pictures do differently for each layout. A new layout is a module here and an entry below."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from zarrloader.arrays import Array
from zarrloader.explore.layouts import dense, sparse
from zarrloader.explore.moments import Moments
from zarrloader.explore.pictures import Picture
from zarrloader.rows import Rows
from zarrloader.store.layouts import DenseLayout, Layout, RaggedLayout, SparseLayout, layout_of
from zarrloader.store.schema import Field


class LayoutFunctions(NamedTuple):
    #: Takes some rows, and the axes of a sample that are not pooled.
    moments: Callable[[Rows, tuple[int, ...]], Moments]
    #: Draws one sample, given as a dense array.
    draw: Callable[[Array], Picture]
    #: Whether a feature that is constant in some rows is worth a finding. Rare sparse ones are zero in any sample.
    constant_is_suspect: bool


# Text has neither statistics nor pictures.
_BY_LAYOUT: dict[type[Layout], LayoutFunctions] = {
    DenseLayout: LayoutFunctions(dense.moments, dense.draw, constant_is_suspect=True),
    SparseLayout: LayoutFunctions(sparse.moments, sparse.draw, constant_is_suspect=False),
    RaggedLayout: LayoutFunctions(dense.moments, dense.draw, constant_is_suspect=True),
}


def functions_for(field: Field) -> LayoutFunctions:
    return _BY_LAYOUT[type(layout_of(field))]
