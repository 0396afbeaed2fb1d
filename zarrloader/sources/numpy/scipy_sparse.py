"""Describes the sparse matrix that ``scipy.sparse.save_npz`` stores as several arrays of an ``.npz`` file."""

from __future__ import annotations

from zarrloader.arrays import Array
from zarrloader.sources.dense import InMemory, read_small
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Data
from zarrloader.sources.sparse import BY_COLUMN, BY_ROW, CompressedSparse, CooSparse, read_shape

#: The names of the arrays that any of SciPy's formats uses. Any other array in the file is a variable of its own.
NAMES = frozenset({"format", "shape", "data", "indices", "indptr", "row", "col", "coords", "offsets", "_is_array"})


def is_matrix(arrays: dict[str, Data]) -> bool:
    return {"format", "shape", "data"} <= arrays.keys() and not arrays["format"].shape


def read_matrix(file: OpenSource, arrays: dict[str, Data]) -> Data:
    def small(name: str) -> Array:
        return read_small(file, arrays[name], f"the sparse matrix's {name}")

    form = small("format").item()
    shape = read_shape(file, arrays["shape"])
    if len(shape) != 2:
        raise file.unread(
            f"its sparse array has the shape {shape}. Reshape it to samples by features, and save it again"
        )
    if form in ("csr", "csc"):
        major = BY_COLUMN if form == "csc" else BY_ROW
        return CompressedSparse(file, shape, major, arrays["data"], arrays["indices"], arrays["indptr"])
    if form == "coo" and "row" in arrays:
        return CooSparse(file, shape, arrays["data"], arrays["row"], arrays["col"])
    if form == "coo":
        return CooSparse(file, shape, arrays["data"], *map(InMemory, small("coords")[:2]))

    # The other formats are rare, so SciPy converts them in memory. SciPy is imported late, as that is slow.
    import scipy.sparse

    if form == "bsr":
        matrix = scipy.sparse.bsr_array((small("data"), small("indices"), small("indptr")), shape)
        matrix.check_format()
    elif form == "dia":
        matrix = scipy.sparse.dia_array((small("data"), small("offsets")), shape)
    else:
        raise file.unread(f"its sparse format {form!r} is not read. Save it as CSR with scipy.sparse.save_npz")
    entries = matrix.tocoo()
    return CooSparse(file, shape, InMemory(entries.data), InMemory(entries.row), InMemory(entries.col))
