"""Layouts, which say how a field's rows are spread over Zarr arrays: dense, sparse, ragged or text.

To add a layout, write a module here and add it to ``_LAYOUTS``.
"""

from zarrloader.store.layouts.base import ArrayRole, EntryKind, Layout
from zarrloader.store.layouts.dense import DenseLayout
from zarrloader.store.layouts.ragged import RaggedLayout
from zarrloader.store.layouts.sparse import SparseLayout
from zarrloader.store.layouts.text import TextLayout
from zarrloader.store.schema import Field

__all__ = ["ArrayRole", "DenseLayout", "EntryKind", "Layout", "RaggedLayout", "SparseLayout", "TextLayout", "layout_of"]

_LAYOUTS: dict[str, type[Layout]] = {"dense": DenseLayout, "sparse": SparseLayout, "ragged": RaggedLayout}


def layout_of(field: Field) -> Layout:
    # The catalogue and users see text as a dense field of the kind "text". Only its container differs.
    return TextLayout(field) if field.kind == "text" else _LAYOUTS[field.layout](field)
