"""Plain HDF5 and NetCDF4: every dataset is a variable."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from zarrloader.sources.dense import variables_of
from zarrloader.sources.hdf5.tree import Tree
from zarrloader.sources.protocol import Contents, Skipped, Variable

#: How NetCDF marks the empty dataset that stands for a dimension without coordinates.
_BARE_DIMENSION = "This is a netCDF dimension but not"
#: The attributes by which NetCDF's readers would change the stored values.
_PACKING_ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


def recognises(tree: Tree) -> bool:
    return True


def read_header(tree: Tree) -> Contents:
    format = "netcdf4" if "_NCProperties" in tree.root.attrs else "hdf5"
    return Contents.from_found(format, _variables(tree))


def _variables(tree: Tree) -> Iterator[Variable | Skipped]:
    for path in tree.walk():
        if str(tree.attribute(path, "NAME")).startswith(_BARE_DIMENSION):
            continue
        data = tree.array(path)
        if isinstance(data, str):
            yield Skipped(path, data)
            continue
        note = _packing_note(tree, path)
        for variable in variables_of(path, data):
            yield replace(variable, note=note)


def _packing_note(tree: Tree, path: str) -> str | None:
    settings = []
    for key in _PACKING_ATTRIBUTES:
        value = tree.attribute(path, key)
        if str(value) in ("None", "nan"):  # a fill value of NaN changes nothing about how values read
            continue
        shown = f"{value:.7g}" if isinstance(value, float) else value
        settings.append(f"{key}={shown}")
    if not settings:
        return None
    return f"{path} is kept as stored, not scaled or masked: {', '.join(settings)}. Apply these in a transform."
