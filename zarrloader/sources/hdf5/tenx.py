"""Describes Cell Ranger's HDF5 files of versions 2 and 3. Each holds a CSC matrix of genes by cells."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from zarrloader.arrays import Array
from zarrloader.sources.dense import feature_columns, feature_names
from zarrloader.sources.file import OpenSource
from zarrloader.sources.hdf5.tree import Hdf5Tree
from zarrloader.sources.protocol import Contents, Variable
from zarrloader.sources.sparse import BY_COLUMN, read_shape

_PARTS = {"data", "indices", "indptr", "shape", "barcodes"}
#: Only this many top groups are searched for a matrix. A 10x file has a few, and a plain HDF5 file, which is searched
#: too, may have thousands.
_MOST_GENOMES = 64
_GENE_AXIS, _CELL_AXIS = 0, 1
#: The names that scanpy gives to these gene columns.
_AS_IN_SCANPY = {"id": "gene_ids", "feature_type": "feature_types"}


def recognises(tree: Hdf5Tree) -> bool:
    return bool(_matrix_groups(tree))


def read_header(tree: Hdf5Tree) -> Contents:
    first, *others = _matrix_groups(tree)
    barcodes = tree.required(f"{first}/barcodes")
    variables = [
        replace(_matrix(tree, first), role="main", field="x"),
        Variable(f"{first}/barcodes", barcodes, role="column", axis=0, identifier=True),
    ]
    notices = []
    for group in others:
        # Filtered genomes hold different cells, so they are not fields of the same rows.
        variables.append(replace(_matrix(tree, group), role="hidden"))
        notices.append(f"Only the genome {first} is taken by default; {group} is there too.")
    return Contents("10x-h5", variables, notices=notices)


def _matrix_groups(tree: Hdf5Tree) -> list[str]:
    """The groups that hold a matrix: ``matrix`` in version 3, and one for each genome in version 2."""
    return [name for name in tree.names("/")[:_MOST_GENOMES] if set(tree.names(name)) >= _PARTS]


def _matrix(tree: Hdf5Tree, group: str) -> Variable:
    """Make the variable for a group's counts, with the genes as its features."""
    shape = read_shape(tree.file, tree.required(f"{group}/shape"))
    data = tree.sparse(group, shape, BY_COLUMN)
    names = tree.array(f"{group}/features/name")
    if isinstance(names, str):  # version 2
        names = tree.array(f"{group}/gene_names")
    count = data.shape[_GENE_AXIS]
    genes, columns = feature_names(tree.file, names, count), partial(_gene_columns, group, count)
    return Variable(group, data, axis=_CELL_AXIS, features=genes, feature_columns=columns)


def _gene_columns(group: str, count: int, file: OpenSource) -> dict[str, Array]:
    tree = Hdf5Tree(file)
    names = [name for name in tree.names(f"{group}/features") if name not in ("name", "_all_tag_keys")]
    paths = {_AS_IN_SCANPY.get(name, name): f"{group}/features/{name}" for name in names}
    paths = paths or {"gene_ids": f"{group}/genes"}  # version 2
    return feature_columns(file, ((name, tree.array(path)) for name, path in paths.items()), count)
