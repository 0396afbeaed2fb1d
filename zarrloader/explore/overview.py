"""Describes what a store holds from its catalogue, without reading any rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from zarrloader import kernel
from zarrloader.arrays import TEXT
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.store.description import Static
from zarrloader.store.schema import Field, field_type, sample_bytes
from zarrloader.store.store import Store
from zarrloader.text import format_shape, format_size, plural
from zarrloader.views import Table, View


def store_info(store: Store, manifests: Sequence[CommittedManifest] = ()) -> dict[str, Any]:
    """The dict that ``repo.info()`` returns and ``zarrloader info`` prints."""
    sources = store.sources()
    arrays = store.catalogue.arrays.values()
    return {
        "path": store.storage.url,
        "format": store.catalogue.format,
        "kernel": kernel.NAME,
        "id": store.id,
        "rows": store.rows,
        "erased_rows": len(store.erased),
        "fields": {field.name: _field_info(store, field) for field in store.fields.values()},
        "statics": {static.name: _static_info(static) for static in store.statics.values()},
        "stored_bytes": sum(spec.stored_bytes for spec in arrays),
        "shards": sum(len(spec.shards) for spec in arrays),
        "chunk_rows": store.catalogue.chunk_rows,
        "source_root": sources["root"],
        "source_files": len(sources["sources"]),
        "source_bytes": sum(item["size"] for item in sources["sources"]),
        "skipped": {item["path"]: item["reason"] for item in sources["skipped"]},
        "manifests": {
            each.name: {"version": each.version, "id": each.id, "splits": each.split_rows} for each in manifests
        },
    }


def _field_info(store: Store, field: Field) -> dict[str, Any]:
    return {
        "shape": list(field.shape),
        "axes": list(field.axes),
        "dtype": field_type(field),
        "layout": field.layout,
        "codec": store.specs(field)[0].codec.name,
        "tile": list(store.specs(field)[0].tile) or None,
        "raw_bytes": _raw_bytes(store, field),
        "stored_bytes": store.stored_bytes(field),
    }


def _static_info(static: Static) -> dict[str, Any]:
    dtype = "text" if static.dtype == TEXT else static.dtype.name
    return {"shape": list(static.shape), "axes": list(static.axes), "dtype": dtype, "coordinate": static.is_coordinate}


def _raw_bytes(store: Store, field: Field) -> int:
    """The size of a field's values as an uncompressed, dense array."""
    values = store.specs(field)[0]
    if field.layout == "ragged":
        return values.shape[0] * values.row_bytes
    return store.rows * sample_bytes(field.shape, field.dtype)


def store_view(store: Store) -> View:
    """The table of fields that a ``Repository`` shows at a prompt or in a notebook."""
    rows = []
    for field in store.fields.values():
        stored = format_size(store.stored_bytes(field))
        tile = store.specs(field)[0].tile
        layout = f"{field.layout}, tiles of {format_shape(tile)}" if tile else field.layout
        rows.append([field.name, format_shape(field.shape, field.axes), field_type(field), layout, stored])
    table = Table(["field", "sample", "type", "layout", "stored"], rows)
    erased = f", {len(store.erased):,} of them erased" if len(store.erased) else ""
    return View(f"Repository {store.storage.url}", plural(store.rows, "row") + erased, table)
