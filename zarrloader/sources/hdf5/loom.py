"""Describes loom files of specifications 2 and 3: a matrix of genes by cells, with annotations of both."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial

from zarrloader.arrays import TEXT, Array, text_array
from zarrloader.sources.dense import Derived, feature_columns, feature_names
from zarrloader.sources.file import OpenSource
from zarrloader.sources.hdf5.tree import Hdf5Tree
from zarrloader.sources.protocol import Contents, Data, Skipped, Variable

#: The usual names of the annotation that names the genes, with the best first, and of the one that names the cells.
#: Letter case is ignored.
_GENES = ("gene", "var_names", "gene_names", "gene_name", "genename", "symbol", "accession", "gene_id")
_CELLS = ("cellid", "obs_names", "cell_id", "cell_names", "barcode", "barcodes")
_REFERENCE = re.compile(r"&#(\d{3,6});")
_GENE_AXIS, _CELL_AXIS = 0, 1


def recognises(tree: Hdf5Tree) -> bool:
    names = tree.top_names
    return b"matrix" in names and (b"col_attrs" in names or b"row_attrs" in names)


def read_header(tree: Hdf5Tree) -> Contents:
    return Contents.from_found("loom", _variables(tree))


def _variables(tree: Hdf5Tree) -> Iterator[Variable | Skipped]:
    matrix = tree.required("matrix")
    if len(matrix.shape) != 2:
        raise tree.file.unread(
            f"it is laid out as loom, but its matrix has the shape {matrix.shape}, not genes by cells. Load it with "
            "h5py, and use zl.write"
        )
    genes = _gene_names(tree, matrix.shape[_GENE_AXIS])
    columns = partial(_gene_columns, matrix.shape[_GENE_AXIS])
    of_genes = partial(Variable, axis=_CELL_AXIS, features=genes, feature_columns=columns)
    yield of_genes("matrix", matrix, role="main", field="x")
    for group in ("layers", "col_attrs"):
        for name in tree.names(group):
            path = f"{group}/{name}"
            data = _array(tree, path)
            if isinstance(data, str):
                yield Skipped(path, data)
            elif group == "layers":
                yield of_genes(path, data, role="extra", field=name)
            else:
                yield Variable(path, data, role="column", field=name, axis=0, identifier=name.lower() in _CELLS)


def _gene_names(tree: Hdf5Tree, count: int) -> tuple[str, ...] | None:
    spellings = {name.lower(): name for name in tree.names("row_attrs")}
    for name in _GENES:
        if name in spellings:
            return feature_names(tree.file, _array(tree, f"row_attrs/{spellings[name]}"), count)
    return None


def _gene_columns(count: int, file: OpenSource) -> dict[str, Array]:
    def read() -> dict[str, Array]:
        tree = Hdf5Tree(file)
        columns = ((name, _array(tree, f"row_attrs/{name}")) for name in tree.names("row_attrs"))
        return feature_columns(file, columns, count)

    return file.shared(("gene columns",), read)


def _array(tree: Hdf5Tree, path: str) -> Data | str:
    data = tree.array(path)
    if isinstance(data, Data) and data.dtype == TEXT and tree.get(path).dtype.kind == "S":
        return _Unescaped([data], TEXT)
    return data


class _Unescaped(Derived):
    """Decodes the XML character references, such as ``&#233;``, that specification 2 writes for non-ASCII text."""

    def combine(self, *values: Array) -> Array:
        (escaped,) = values
        texts = [_unescape(text) for text in escaped.reshape(-1).tolist()]
        return text_array(texts).reshape(escaped.shape)


def _unescape(text: str) -> str:
    if "&#" not in text:  # true of nearly all texts, and much faster than the pattern
        return text
    return _REFERENCE.sub(lambda match: chr(int(match[1])), text)
