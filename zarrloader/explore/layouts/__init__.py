"""The parts of statistics and of the report that depend on a field's layout.

To support a new layout, write a module here and add it to ``_BY_LAYOUT``.
"""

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
    """How the rows of one layout are summarised and drawn."""

    #: Computes the moments of some rows. Its second argument has the axes of a sample that keep separate statistics.
    moments: Callable[[Rows, tuple[int, ...]], Moments]
    #: Draws one sample, given as a dense array.
    draw: Callable[[Array], Picture]
    #: Whether the report should mention a feature that is constant in the rows that it examined. A rare feature of a
    #: sparse field is often zero in all of them.
    constant_is_suspect: bool


# Text has neither statistics nor pictures.
_BY_LAYOUT: dict[type[Layout], LayoutFunctions] = {
    DenseLayout: LayoutFunctions(dense.moments, dense.draw, constant_is_suspect=True),
    SparseLayout: LayoutFunctions(sparse.moments, sparse.draw, constant_is_suspect=False),
    RaggedLayout: LayoutFunctions(dense.moments, dense.draw, constant_is_suspect=True),
}


def functions_for(field: Field) -> LayoutFunctions:
    return _BY_LAYOUT[type(layout_of(field))]
