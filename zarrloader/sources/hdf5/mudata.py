"""Recognises MuData files, in order to refuse them with advice.

They would otherwise pass for AnnData without a matrix.
"""

from __future__ import annotations

from zarrloader.sources.hdf5.tree import Hdf5Tree
from zarrloader.sources.protocol import Contents
from zarrloader.text import listing


def recognises(tree: Hdf5Tree) -> bool:
    return {b"mod", b"obs", b"var"} <= set(tree.top_names) and tree.is_group("mod") and not tree.has("X")


def read_header(tree: Hdf5Tree) -> Contents:
    modalities = tree.names("mod")
    first = modalities[0] if modalities else "rna"
    raise tree.file.unread(
        f"it is a MuData file, which is not read, because its modalities ({listing(modalities)}) may each hold other "
        f"cells. Save one as h5ad and ingest that: mudata.read_h5mu(PATH)[{first!r}].write_h5ad('cells.h5ad')"
    )
