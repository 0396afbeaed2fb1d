"""Loom, specifications 2 and 3: genes by cells, with attributes along both."""

from __future__ import annotations

import re

from zarrloader.arrays import TEXT, Array, text_array
from zarrloader.sources.dense import Derived
from zarrloader.sources.hdf5 import Tree
from zarrloader.sources.protocol import Contents, Data, Skipped, Variable

_GENES = ("gene", "var_names", "gene_names", "gene_name", "genename", "symbol", "accession", "gene_id")
_CELLS = ("cellid", "obs_names", "cell_id", "cell_names", "barcode", "barcodes")
_REFERENCE = re.compile(r"&#(\d{3,6});")


def recognises(names: list[bytes]) -> bool:
    return b"matrix" in names and (b"col_attrs" in names or b"row_attrs" in names)


class _Unescaped(Derived):
    """Specification 2 writes what is not ASCII as XML character references."""

    def combine(self, *values: Array) -> Array:
        texts = values[0].reshape(-1).tolist()
        texts = [_REFERENCE.sub(lambda match: chr(int(match[1])), t) if "&#" in t else t for t in texts]
        return text_array(texts).reshape(values[0].shape)


def inspect(tree: Tree) -> Contents:
    def attribute(path: str) -> Data | str:
        data = tree.array(path)
        escaped = isinstance(data, Data) and data.dtype == TEXT and tree.root[path].dtype.kind == "S"
        return _Unescaped([data], TEXT) if escaped and isinstance(data, Data) else data

    contents, matrix = Contents("loom"), tree.required("matrix")
    if len(matrix.shape) != 2:
        raise tree.file.damaged(f"its matrix has the shape {matrix.shape}, not genes by cells")
    along_genes = {name.lower(): name for name in tree.names("row_attrs")}
    named = next((along_genes[name] for name in _GENES if name in along_genes), None)
    genes = tree.feature_names(attribute(f"row_attrs/{named}"), matrix.shape[0]) if named else None
    contents.variables.append(Variable("matrix", matrix, "main", "x", 1, features=genes))
    for folder in ("layers", "col_attrs"):
        for name in tree.names(folder):
            path = f"{folder}/{name}"
            if isinstance(data := attribute(path), str):
                contents.skipped.append(Skipped(path, data))
            elif folder == "layers":
                contents.variables.append(Variable(path, data, "extra", name, 1, features=genes))
            else:
                contents.variables.append(Variable(path, data, "column", name, 0, identifier=name.lower() in _CELLS))
    return contents
