"""Describes what a Zarr store holds: an AnnData object, an xarray dataset, or plain arrays."""

from __future__ import annotations

import base64
import struct
from typing import Any

import numpy as np

from zarrloader.sources import anndata
from zarrloader.sources.attributes import OF_THE_FILE, as_shared_json
from zarrloader.sources.dense import variables_of
from zarrloader.sources.file import OpenSource
from zarrloader.sources.netcdf.conventions import DeclaredVariable, interpret
from zarrloader.sources.protocol import Contents, Data, Skipped
from zarrloader.sources.zarr.array import ZarrArray
from zarrloader.sources.zarr.tree import ZarrTree

_FILLS = ("_FillValue", "missing_value")


def read_header(file: OpenSource) -> Contents:
    tree = ZarrTree(file)
    if tree.is_group("mod") and anndata.recognises(tree) and not tree.has("X"):
        raise file.unread(
            "it is a MuData store, whose modalities may each hold other cells. "
            f"Ingest one, such as {file.source.url}/mod/{next(iter(tree.names('mod')), 'rna')}"
        )
    if anndata.recognises(tree):
        return anndata.read_header(tree, "anndata-zarr")
    declared, skipped, labels = [], [], {}
    for path in tree.walk():
        data = tree.array(path)
        if isinstance(data, str):
            skipped.append(Skipped(path or "x", data))
            continue
        dimensions = tree.dimensions(path) if isinstance(data, ZarrArray) and not data.dtype.names else ()
        if not all(dimensions):
            labels[path or "x"], dimensions = dimensions, ()
        attributes = _attributes(tree, path, data, bool(dimensions))
        declared += [
            DeclaredVariable(each, dimensions, attributes) for each in variables_of(path or "x", data, bare=not path)
        ]
    by_path = {each.variable.name: each.attributes for each in declared}
    by_path[OF_THE_FILE] = tree.attributes("") if tree.is_group("") else {}
    return Contents("zarr", interpret(file, declared, (), labels), skipped, attributes=as_shared_json(by_path))


def _attributes(tree: ZarrTree, path: str, data: Data, has_dimensions: bool) -> dict[str, Any]:
    """An array's attributes as NetCDF would have them.

    xarray keeps a fill value in the array's metadata in Zarr 2, and writes a float one in base64 in Zarr 3.
    """
    found = tree.attributes(path)
    is_version_2 = tree.attribute(path, "_ARRAY_DIMENSIONS") is not None
    if has_dimensions and is_version_2 and tree.fill_value(path) is not None:
        found.setdefault("_FillValue", tree.fill_value(path))
    if data.dtype.kind == "f" and isinstance(found.get("_FillValue"), str):
        (found["_FillValue"],) = struct.unpack("<d", base64.b64decode(found["_FillValue"]))
    for name in _FILLS if data.dtype.kind in "iuf" else ():
        if name in found and np.asarray(found[name]).dtype.kind in "iuf":
            found[name] = np.asarray(found[name]).astype(data.dtype)[()]
    return found
