"""Cell Ranger's feature-barcode matrices, versions 2 and 3: CSC, with cells as columns."""

from __future__ import annotations

from zarrloader.sources.dense import feature_names
from zarrloader.sources.hdf5.tree import Tree
from zarrloader.sources.protocol import Contents, Data, Variable
from zarrloader.sources.sparse import BY_COLUMN, read_shape

_PARTS = {"data", "indices", "indptr", "shape", "barcodes"}
#: Every plain HDF5 file is searched too, and may have thousands of groups. A 10x file has a few.
_MOST_GENOMES = 64
_GENE_AXIS, _CELL_AXIS = 0, 1


def recognises(tree: Tree) -> bool:
    return bool(_matrix_groups(tree))


def read_header(tree: Tree) -> Contents:
    first, *others = _matrix_groups(tree)
    data, genes = _matrix(tree, first)
    barcodes = tree.required(f"{first}/barcodes")
    variables = [
        Variable(first, data, role="main", field="x", axis=_CELL_AXIS, features=genes),
        Variable(f"{first}/barcodes", barcodes, role="column", axis=0, identifier=True),
    ]
    notices = []
    for group in others:
        # Filtered genomes hold different cells, so they are not fields of the same rows.
        data, genes = _matrix(tree, group)
        variables.append(Variable(group, data, role="hidden", axis=_CELL_AXIS, features=genes))
        notices.append(f"Only the genome {first} is taken by default; {group} is there too.")
    return Contents("10x-h5", variables, notices=notices)


def _matrix_groups(tree: Tree) -> list[str]:
    """The groups that hold a matrix: ``matrix`` in version 3, and one for each genome in version 2."""
    return [name for name in tree.names("/")[:_MOST_GENOMES] if set(tree.names(name)) >= _PARTS]


def _matrix(tree: Tree, group: str) -> tuple[Data, tuple[str, ...] | None]:
    """A group's counts, and the names of its genes."""
    shape = read_shape(tree.file, tree.required(f"{group}/shape"))
    data = tree.sparse(group, shape, BY_COLUMN)
    names = tree.array(f"{group}/features/name")
    if isinstance(names, str):  # version 2
        names = tree.array(f"{group}/gene_names")
    return data, feature_names(tree.file, names, data.shape[_GENE_AXIS])
