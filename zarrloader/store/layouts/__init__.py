"""How a field's rows lie in Zarr arrays. A new layout is a module here and an entry in ``_LAYOUTS``."""

from zarrloader.store.layouts.base import ArrayRole, EntryKind, Layout
from zarrloader.store.layouts.dense import DenseLayout
from zarrloader.store.layouts.ragged import RaggedLayout
from zarrloader.store.layouts.sparse import SparseLayout
from zarrloader.store.layouts.text import TextLayout
from zarrloader.store.schema import Field

__all__ = ["ArrayRole", "DenseLayout", "EntryKind", "Layout", "RaggedLayout", "SparseLayout", "TextLayout", "layout_of"]

_LAYOUTS: dict[str, type[Layout]] = {"dense": DenseLayout, "sparse": SparseLayout, "ragged": RaggedLayout}


def layout_of(field: Field) -> Layout:
    # To users and in the catalogue, text is a dense field of another kind.
    return TextLayout(field) if field.kind == "text" else _LAYOUTS[field.layout](field)
