"""Row containers as plain arrays, for the stages that do not take containers yet."""

from collections.abc import Sequence
from typing import Any

from zarrloader.arrays import Array
from zarrloader.rows import Csr, as_rows, concatenate

Rows = Array | Csr


def join_rows(parts: Sequence[Any]) -> Any:
    joined = concatenate([as_rows(part) for part in parts])
    return joined if isinstance(joined, Csr) else joined.to_dense()


def dense_rows(rows: Any) -> Array:
    return as_rows(rows).to_dense()


def row_hashes(rows: Any) -> Array:
    return as_rows(rows).hashes()


def sparse_paths(name: str) -> tuple[str, str, str]:
    return f"{name}/data", f"{name}/indices", f"{name}/indptr"
