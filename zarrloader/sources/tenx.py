"""Cell Ranger's feature-barcode matrices, versions 2 and 3: CSC, with cells as columns."""

from __future__ import annotations

from zarrloader.sources.hdf5 import Tree
from zarrloader.sources.protocol import Contents, Variable
from zarrloader.sources.sparse import read_shape

_PARTS = {"data", "indices", "indptr", "shape", "barcodes"}


def matrices(tree: Tree) -> list[str]:
    """The groups that hold a matrix: ``matrix`` in version 3, and one for each genome in version 2."""
    return [name for name in tree.names("/")[:64] if set(tree.names(name)) >= _PARTS]


def inspect(tree: Tree, groups: list[str]) -> Contents:
    contents = Contents("10x-h5")
    for group in groups:
        data = tree.sparse(group, read_shape(tree.file, tree.required(f"{group}/shape")), 1)
        lists = [tree.array(f"{group}/{name}") for name in ("features/name", "gene_names")]
        genes = tree.feature_names(lists[isinstance(lists[0], str)], data.shape[0])
        if group == groups[0]:
            barcodes = tree.required(f"{group}/barcodes")
            contents.variables.append(Variable(group, data, "main", "x", 1, features=genes))
            contents.variables.append(Variable(f"{group}/barcodes", barcodes, "column", axis=0, identifier=True))
        else:
            # Filtered genomes hold different cells, so they are not fields of the same rows.
            contents.variables.append(Variable(group, data, "hidden", axis=1, features=genes))
            contents.notices.append(f"Only the genome {groups[0]} is taken by default; {group} is there too.")
    return contents
