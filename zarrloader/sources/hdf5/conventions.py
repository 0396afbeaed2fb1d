"""Reads the header of any HDF5 file. It finds out which program's convention the file follows, such as loom or h5ad."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from zarrloader.sources import anndata
from zarrloader.sources.file import OpenSource
from zarrloader.sources.hdf5 import loom, matlab, mudata, pandas_store, plain, tenx
from zarrloader.sources.hdf5.strings import BINARY
from zarrloader.sources.hdf5.tree import Hdf5Tree
from zarrloader.sources.hdf5.unreadable import StoppingReason, UnfollowedLink
from zarrloader.sources.protocol import Contents, ExternalArray, Skipped, Variable

#: The names that people give their inputs and labels.
_NAME_OF_DATA = re.compile(
    r"(.*[_./])?(x|y|data|images?|inputs?|features?|matrix|labels?|targets?|class|masks?)(_[^/]*)?", re.IGNORECASE
)


@dataclass(frozen=True)
class _Convention:
    name: str
    recognises: Callable[[Hdf5Tree], bool]
    read_header: Callable[[Hdf5Tree], Contents]


def _is_h5ad(tree: Hdf5Tree) -> bool:
    return b"obs" in tree.top_names and b"var" in tree.top_names and anndata.recognises(tree)


#: The first convention that recognises a file reads it. The last one, plain HDF5, recognises every file.
CONVENTIONS = (
    _Convention("MATLAB 7.3", matlab.recognises, matlab.read_header),
    _Convention("loom", loom.recognises, loom.read_header),
    _Convention("MuData", mudata.recognises, mudata.read_header),
    _Convention("h5ad", _is_h5ad, lambda tree: anndata.read_header(tree, "h5ad")),
    _Convention("pandas", pandas_store.recognises, pandas_store.read_header),
    _Convention("10x", tenx.recognises, tenx.read_header),
    _Convention("plain", plain.recognises, plain.read_header),
)


def read_header(file: OpenSource) -> Contents:
    tree = Hdf5Tree(file)
    convention = next(convention for convention in CONVENTIONS if convention.recognises(tree))
    contents = convention.read_header(tree)
    if tree.parts:
        contents = replace(contents, variables=_with_parts(contents.variables, tree.parts))
    if contents.skipped:
        skipped = [
            item._replace(reason=str(item.reason), needed=_is_needed(item, contents.variables))
            for item in contents.skipped
        ]
        contents = replace(contents, skipped=skipped)
    return contents


def _with_parts(variables: list[Variable], parts: Mapping[str, tuple[ExternalArray, ...]]) -> list[Variable]:
    """Record in each variable which arrays of other files it uses. ``parts`` has those arrays by dataset.

    A variable may be a dataset, a group of datasets such as a sparse matrix, or one member of a dataset's records.
    """
    below: dict[str, list[ExternalArray]] = {}
    for path, found in parts.items():
        below.setdefault(path, []).extend(found)
        below.setdefault(path.rpartition("/")[0], []).extend(found)
    return [
        replace(variable, parts=tuple(below.get(variable.name) or parts.get(variable.name.rpartition(".")[0], ())))
        for variable in variables
    ]


def _is_needed(item: Skipped, variables: list[Variable]) -> bool:
    """Whether a skipped item probably holds inputs or labels, so that ingest must not go on without it."""
    if isinstance(item.reason, StoppingReason):
        return True
    if item.reason == BINARY and item.shape:
        largest = max((variable.data.shape for variable in variables), key=math.prod, default=())
        return item.shape[:1] == largest[:1]  # it has an entry for each sample
    if not isinstance(item.reason, UnfollowedLink):
        return False
    only_columns_remain = all(math.prod(variable.data.shape[1:]) == 1 for variable in variables)
    return only_columns_remain or bool(_NAME_OF_DATA.fullmatch(item.name))
