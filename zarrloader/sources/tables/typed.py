"""Arrow's columns as fields: the shape and type that their values need, and those values."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zarrloader.arrays import TEXT, Array, DType
from zarrloader.errors import SourceError
from zarrloader.sources.protocol import MOST_DEPTH
from zarrloader.sources.tables.table import Unsettled

#: Up to here, float64 holds every integer.
EXACT_INTEGERS = 2**53
_FLOAT = np.dtype(np.float64)
_RAGGED = "its lists differ in length, and samples of different sizes cannot be stored yet"
_BYTES = "it holds bytes that are not UTF-8 text, and fields of bytes cannot be stored yet"
_CONTROL_CHARACTERS = r"[\x00-\x08\x0e-\x1a\x1c-\x1f]"


@dataclass(frozen=True)
class Typed:
    """What some rows of a column have shown."""

    #: Of a single value. None while there has been none.
    element: DType | None = None
    #: None while there has been no row.
    lengths: tuple[int, ...] | None = None
    has_gaps: bool = False
    #: Whether it has integers that float64 would round.
    is_huge: bool = False
    categories: tuple[str, ...] | None = None
    #: Why it cannot be a field, and about how many bytes are then left out.
    refusal: str | None = None
    nbytes: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lengths or ()

    @property
    def dtype(self) -> DType:
        if self.element is None:
            return _FLOAT
        if self.is_huge and (self.has_gaps or self.element == _FLOAT):
            return TEXT
        return _FLOAT if self.has_gaps and self.element.kind in "biu" else self.element

    def joined(self, other: Typed) -> Typed:
        """With more rows of the column. Where their types cannot be joined, this one's stays."""
        lengths = other.lengths if self.lengths is None else self.lengths
        element = other.element if self.element is None else self.element
        if element is not None and other.element is not None and {element.kind, other.element.kind} == {"i", "f"}:
            element = np.result_type(element, other.element)
        both = Typed(
            element,
            lengths,
            self.has_gaps or other.has_gaps,
            self.is_huge or other.is_huge,
            other.categories if self.categories is None else self.categories,
            self.refusal or other.refusal or (None if other.lengths in (None, lengths) else _RAGGED),
            self.nbytes + other.nbytes,
        )
        if both.dtype == TEXT and both.shape and not both.refusal:
            return replace(both, refusal="its lists hold text, or large integers beside missing values")
        return both


@contextmanager
def as_damage() -> Iterator[None]:
    """Not all of pyarrow's errors are of the built-in kinds that a source is blamed for."""
    try:
        yield
    except pa.ArrowException as error:
        raise ValueError(str(error)) from error


def leaves(table: Any) -> Iterator[tuple[str, Any]]:
    """The columns of a table or a record batch. The members of a struct are named ``outer.inner``."""
    for name, column in zip(table.schema.names, table.columns):
        yield from _leaves(name, column, depth=0)


def _leaves(name: str, column: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if not pa.types.is_struct(column.type):
        yield name, column
        return
    if depth >= MOST_DEPTH:
        raise SourceError(f"The column {name[:100]} is nested past the limit of {MOST_DEPTH} levels. Flatten it.")
    for member, values in zip(column.type, column.flatten()):
        yield from _leaves(f"{name}.{member.name}", values, depth + 1)


def index_columns(schema: Any) -> tuple[str, ...]:
    """Those in which pandas has saved its index."""
    listed = (schema.pandas_metadata or {}).get("index_columns", [])
    return tuple(name for name in listed if isinstance(name, str))


def notices_of(schema: Any, url: str) -> list[str]:
    columns = (schema.pandas_metadata or {}).get("columns", [])
    periods = [each["field_name"] for each in columns if str(each.get("numpy_type")).startswith("period")]
    return [
        f"In {url}, {name} counts pandas' periods from 1970. For times, save it after to_timestamp()."
        for name in periods
    ]


def is_known_by_type(kind: Any) -> bool:
    """Whether no value can change what a column of this type becomes."""
    checks = (pa.types.is_floating, pa.types.is_temporal, pa.types.is_null, _is_text)
    return any(check(kind) for check in checks)


def _is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _is_bytes(kind: Any) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind)


def _is_list(kind: Any) -> bool:
    checks = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list, pa.types.is_list_view)
    return any(check(kind) for check in checks)


class _Refused(Exception):
    pass


@dataclass
class _Flat:
    """A column as the values of its rows end to end."""

    values: Any
    lengths: tuple[int, ...] | None
    #: For each level of lists, from the outside in: which are there, or None if all are.
    present: list[Array | None]

    @classmethod
    def of(cls, column: Any) -> _Flat:
        lengths: list[int] = []
        present: list[Array | None] = []
        tensor, is_unknown = _tensor_shape(column.type), False
        while _is_list((column := _plain(column)).type):
            if len(lengths) >= MOST_DEPTH - 1:
                raise _Refused(f"its lists are nested past the limit of {MOST_DEPTH} levels")
            least, most = (each.as_py() for each in pc.min_max(pc.list_value_length(column)).values())
            if least != most:
                raise _Refused(_RAGGED)
            is_unknown |= most is None
            lengths.append(most or 0)
            present.append(column.is_valid().to_numpy(zero_copy_only=False) if column.null_count else None)
            column = pc.list_flatten(column)
        is_unknown |= pa.types.is_null(column.type) and not lengths
        return cls(column, None if is_unknown else tensor or tuple(lengths), present)


def _tensor_shape(kind: Any) -> tuple[int, ...] | None:
    if not isinstance(kind, pa.FixedShapeTensorType):
        return None
    if kind.permutation and list(kind.permutation) != sorted(kind.permutation):
        raise _Refused("it is a tensor whose axes are permuted")
    return tuple(kind.shape)


def _plain(column: Any) -> Any:
    """One array, without a dictionary or an extension type around its values."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if getattr(column.type, "extension_name", "") == "arrow.uuid":
        return pa.array([None if each is None else str(each) for each in column.to_pylist()], pa.string())
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.storage
    if pa.types.is_dictionary(column.type):
        column = _plain(column.dictionary).take(column.indices)
    return column.cast(pa.large_string()) if column.type == pa.string_view() else column


def _element_of(values: Any) -> DType | None:
    kind = values.type
    if pa.types.is_null(kind):
        return None
    if _is_text(kind) or (_is_bytes(kind) and _spell_text(values)):
        return TEXT
    if _is_bytes(kind):
        raise _Refused(_BYTES)
    if pa.types.is_decimal(kind):
        return _FLOAT
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return np.dtype(f"M8[{getattr(kind, 'unit', 'D' if pa.types.is_date32(kind) else 'ms')}]")
    if pa.types.is_duration(kind) or pa.types.is_time(kind):
        return np.dtype(f"m8[{kind.unit}]")
    if pa.types.is_boolean(kind) or pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return np.dtype(kind.to_pandas_dtype())
    raise _Refused(f"it holds values of the type {str(kind)[:60]}, which no field has")


def _spell_text(values: Any) -> bool:
    """Older writers do not mark their strings as text."""
    try:
        return not pc.any(pc.match_substring_regex(values.cast(pa.large_string()), _CONTROL_CHARACTERS)).as_py()
    except pa.ArrowInvalid:
        return False


def _is_huge(values: Any) -> bool:
    is_whole = pa.types.is_integer(values.type) or (pa.types.is_decimal(values.type) and values.type.scale == 0)
    if not is_whole or values.type.bit_width < 64:
        return False
    return any(abs(end.as_py() or 0) > EXACT_INTEGERS for end in pc.min_max(values).values())


def _examine(column: Any) -> tuple[Typed, _Flat | None]:
    try:
        flat = _Flat.of(column)
        element = _element_of(flat.values)
        if flat.lengths and 0 in flat.lengths:
            raise _Refused("its lists are empty, or differ in length")
    except _Refused as refused:
        return Typed(refusal=str(refused), nbytes=column.nbytes), None
    has_gaps = bool(flat.values.null_count) or any(mask is not None for mask in flat.present)
    return Typed().joined(Typed(element, flat.lengths, has_gaps, _is_huge(flat.values))), flat


def survey(column: Any) -> Typed:
    found = replace(_examine(column)[0], nbytes=column.nbytes)
    if pa.types.is_dictionary(column.type) and found.element == TEXT:
        first = column.chunk(0) if isinstance(column, pa.ChunkedArray) and column.num_chunks else column
        declared = _plain(first.dictionary).cast(pa.large_string()).to_pylist() if len(first) else []
        return replace(found, categories=tuple(dict.fromkeys(text for text in declared if text is not None)))
    return found


def convert(column: Any, wanted: Typed) -> Array:
    """The values in the shape and type that a survey has given. Raises ``Unsettled`` if it had not seen such ones."""
    if pa.types.is_floating(column.type) and isinstance(column, pa.Array) and not wanted.shape:
        return column.to_numpy(zero_copy_only=False).astype(wanted.dtype, copy=False)  # NaN where it is null
    found, flat = _examine(column)
    both = wanted.joined(found)
    if flat is None or both.refusal or (both.shape, both.dtype) != (wanted.shape, wanted.dtype):
        raise Unsettled("A column's values have changed since they were surveyed. Run the same command again.")
    if flat.lengths is None:
        return np.full((len(column), *wanted.shape), None, wanted.dtype)
    values = _as_numpy(flat.values, wanted.dtype)
    if len(flat.present) < len(wanted.shape):  # a tensor is one list
        values = values.reshape(-1, *wanted.shape)
        return _spread(values, flat.present[0])
    for length, present in zip(wanted.shape[::-1], flat.present[::-1]):
        values = _spread(values.reshape(-1, length, *values.shape[1:]), present)
    return values


def _spread(values: Array, present: Array | None) -> Array:
    if present is None:
        return values
    spread = np.full((len(present), *values.shape[1:]), None, values.dtype)
    spread[present] = values
    return spread


def _as_numpy(values: Any, dtype: DType) -> Array:
    if pa.types.is_null(values.type):
        return np.full(len(values), None, dtype)
    if dtype == TEXT:
        values = values if _is_text(values.type) else values.cast(pa.large_string())
    elif pa.types.is_decimal(values.type):
        values = values.cast(pa.string()).cast(pa.float64())  # a direct cast may miss the nearest float
    elif pa.types.is_time(values.type):
        values = values.cast(f"int{values.type.bit_width}").cast(pa.int64()).cast(pa.duration(values.type.unit))
    elif dtype == _FLOAT:
        values = values.cast(pa.float64())
    return values.to_numpy(zero_copy_only=False).astype(dtype, copy=False)


def survey_all(batch: Any, found: dict[str, Typed]) -> None:
    """Add what a batch shows to what earlier ones have."""
    for name, column in leaves(batch):
        found[name] = found.get(name, Typed()).joined(survey(column))


def leaf_types(schema: Any) -> dict[str, tuple[str, Any]]:
    """For each column: the outermost one that holds it, and its type."""
    found = {}
    for field in schema:
        for name, column in _leaves(field.name, pa.nulls(0, field.type), depth=0):
            if name in found:
                raise ValueError(f"two columns are named {name!r}")
            found[name] = field.name, column.type
    return found
