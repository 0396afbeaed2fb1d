"""The conventions by which programs lay their data out in an HDF5 file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from zarrloader.sources.file import OpenSource
from zarrloader.sources.hdf5 import h5ad, loom, plain, tenx
from zarrloader.sources.hdf5.tree import Tree
from zarrloader.sources.matlab import version73
from zarrloader.sources.protocol import Contents


@dataclass(frozen=True)
class Dialect:
    name: str
    recognises: Callable[[Tree], bool]
    read_header: Callable[[Tree], Contents]


#: The first that recognises a file reads it. Plain HDF5 recognises them all.
DIALECTS = (
    Dialect("MATLAB 7.3", version73.recognises, version73.read_header),
    Dialect("loom", loom.recognises, loom.read_header),
    Dialect("h5ad", h5ad.recognises, h5ad.read_header),
    Dialect("10x", tenx.recognises, tenx.read_header),
    Dialect("plain", plain.recognises, plain.read_header),
)


def read_header(file: OpenSource) -> Contents:
    tree = Tree(file)
    dialect = next(dialect for dialect in DIALECTS if dialect.recognises(tree))
    return dialect.read_header(tree)
