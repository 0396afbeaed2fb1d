"""Surveys and converts columns of Arrow values, for Parquet, Arrow and JSON Lines.

Arrow's type alone does not decide a field's. Integers with nulls need floats, and lists may have one length or many. So
``survey`` looks at the values first, and ``convert`` later gives them the shape and type that it found.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zarrloader.arrays import TEXT, Array, DType, Shape, common_shape, offsets_of
from zarrloader.errors import SourceError
from zarrloader.media import SNIFFED_VALUES, Content, content_of_column
from zarrloader.rows import Ragged
from zarrloader.sources.protocol import MOST_DEPTH, RaggedElements
from zarrloader.sources.values import EXACT_INTEGERS, byte_count
from zarrloader.tables.lists import FlatColumn, UnusableColumn, is_a_file, plain_array
from zarrloader.tables.table import NeedsFullSurvey

_FLOAT = np.dtype(np.float64)
_BYTE = np.dtype(np.uint8)
_CONTROL_CHARACTERS = r"[\x00-\x08\x0e-\x1a\x1c-\x1f]"


@dataclass(frozen=True)
class ArrowSurvey:
    """What has been learnt about a column from some of its rows.

    ``shape`` and ``dtype`` give the field that it needs.
    """

    #: The type of a single value. It is None until a value has been seen.
    element: DType | None = None
    #: The shape of a row, with None for an axis that varies. It is None until a row with values has been seen.
    lengths: Shape | None = None
    #: Whether any row or value is null, and whether any value inside a list is.
    has_gaps: bool = False
    has_gaps_in_lists: bool = False
    #: Whether the rows differ in length even if ``lengths`` has no None, as when some are empty lists.
    is_ragged: bool = False
    #: Whether the column has integers that float64 would round.
    is_huge: bool = False
    categories: tuple[str, ...] | None = None
    #: Set if the column holds bytes and not text. It says how they are decoded.
    content: Content | None = None
    #: Why the column cannot be a field, and about how many bytes are then left out.
    refusal: str | None = None
    nbytes: int = 0
    #: How many rows were surveyed, and how many values or bytes they hold.
    rows: int = 0
    values: int = 0

    @property
    def shape(self) -> Shape:
        if self.content:
            return (None,)
        lengths = self.lengths or ()
        return (None, *lengths[1:]) if self.is_ragged else lengths

    @property
    def elements(self) -> RaggedElements | None:
        return RaggedElements(self.shape, self.values / max(1, self.rows), self.content) if None in self.shape else None

    @property
    def dtype(self) -> DType:
        if self.content:
            return _BYTE
        if self.element is None:
            return _FLOAT
        needs_nan = (
            self.has_gaps_in_lists if None in self.shape else self.has_gaps
        )  # a missing ragged row is an empty one
        if self.is_huge and (needs_nan or self.element == _FLOAT):
            return TEXT
        return _FLOAT if needs_nan and self.element.kind in "biu" else self.element

    @property
    def row_bytes(self) -> float:
        elements = self.elements
        return elements.mean_values * self.dtype.itemsize if elements else byte_count(self.shape, self.dtype)

    def joined(self, other: ArrowSurvey) -> ArrowSurvey:
        """Combine this with the survey of further rows. If their types cannot be combined, this one's type is kept."""
        element = other.element if self.element is None else self.element
        if element is not None and other.element is not None and {element.kind, other.element.kind} == {"i", "f"}:
            element = np.result_type(element, other.element)
        lengths = [each for each in (self.lengths, other.lengths) if each is not None]
        same_depth = len(set(map(len, lengths))) <= 1
        both = ArrowSurvey(
            element,
            common_shape(lengths if same_depth else lengths[:1]) if lengths else None,
            self.has_gaps or other.has_gaps,
            self.has_gaps_in_lists or other.has_gaps_in_lists,
            self.is_ragged or other.is_ragged,
            self.is_huge or other.is_huge,
            other.categories if self.categories is None else self.categories,
            self.content or other.content,
            self.refusal or other.refusal or (None if same_depth else "its lists differ in depth"),
            self.nbytes + other.nbytes,
            self.rows + other.rows,
            self.values + other.values,
        )
        holds_lists = bool(both.lengths) or both.is_ragged
        if holds_lists and (both.content or both.dtype == TEXT) and not both.refusal:
            return replace(both, refusal="its lists hold text or bytes, or large integers beside missing values")
        return both


@contextmanager
def arrow_errors_as_value_errors() -> Iterator[None]:
    """Turn all of pyarrow's errors into ``ValueError``, so that they are reported as damage to the file."""
    try:
        yield
    except pa.ArrowException as error:
        raise ValueError(str(error)) from error


def leaves(table: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and values of each column of a table or record batch. A struct's members are ``outer.inner``."""
    for name, column in zip(table.schema.names, table.columns):
        yield from _leaves(name, column, depth=0)


def _leaves(name: str, column: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if is_a_file(column.type):
        yield name, column
        yield f"{name}.path", pc.struct_field(column, "path")
        return
    if not pa.types.is_struct(column.type):
        yield name, column
        return
    if depth >= MOST_DEPTH:
        raise SourceError(f"The column {name[:100]} is nested past the limit of {MOST_DEPTH} levels. Flatten it.")
    for member, values in zip(column.type, column.flatten()):
        yield from _leaves(f"{name}.{member.name}", values, depth + 1)


def index_columns(schema: Any) -> tuple[str, ...]:
    """The columns in which pandas has saved a data frame's index."""
    listed = (schema.pandas_metadata or {}).get("index_columns", [])
    return tuple(name for name in listed if isinstance(name, str))


def notices_of(schema: Any, url: str) -> list[str]:
    """Notices about the columns of pandas' periods, which are stored as plain integers."""
    columns = (schema.pandas_metadata or {}).get("columns", [])
    periods = [each["field_name"] for each in columns if str(each.get("numpy_type")).startswith("period")]
    return [
        f"In {url}, {name} counts pandas' periods from 1970. For times, save it after to_timestamp()."
        for name in periods
    ]


def is_known_by_type(kind: Any) -> bool:
    """Whether the type alone decides what a column becomes, so that its values need no survey."""
    checks = (pa.types.is_floating, pa.types.is_temporal, pa.types.is_null, _is_text)
    return any(check(kind) for check in checks)


def _is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _is_bytes(kind: Any) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind)


def _element_of(values: Any) -> DType | None:
    """The NumPy type for a flat array of Arrow values, or None if they are all null."""
    kind = values.type
    if pa.types.is_null(kind):
        return None
    if _is_text(kind) or _is_bytes(kind):
        return TEXT
    if pa.types.is_decimal(kind):
        return _FLOAT
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return np.dtype(f"M8[{getattr(kind, 'unit', 'D' if pa.types.is_date32(kind) else 'ms')}]")
    if pa.types.is_duration(kind) or pa.types.is_time(kind):
        return np.dtype(f"m8[{kind.unit}]")
    if pa.types.is_boolean(kind) or pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return np.dtype(kind.to_pandas_dtype())
    raise UnusableColumn(f"it holds values of the type {str(kind)[:60]}, which no field has")


def _look_like_text(values: Any) -> bool:
    """Whether binary values are really text. Older writers do not mark their strings as text."""
    try:
        return not pc.any(pc.match_substring_regex(values.cast(pa.large_string()), _CONTROL_CHARACTERS)).as_py()
    except pa.ArrowInvalid:
        return False


def _is_huge(values: Any) -> bool:
    is_whole = pa.types.is_integer(values.type) or (pa.types.is_decimal(values.type) and values.type.scale == 0)
    if not is_whole or values.type.bit_width < 64:
        return False
    return any(abs(end.as_py() or 0) > EXACT_INTEGERS for end in pc.min_max(values).values())


def _examine(column: Any) -> tuple[ArrowSurvey, FlatColumn | None]:
    """Survey a column's type, shape and nulls. Also return its flat values, unless the column is unusable."""
    try:
        flat = FlatColumn.of(column)
        values, lengths = flat.values, flat.lengths
        element = _element_of(values)
        if lengths and None in lengths and len(lengths) > 1:
            flat.row_shapes(lengths)
    except UnusableColumn as refused:
        return ArrowSurvey(refusal=str(refused), nbytes=column.nbytes), None
    is_binary = _is_bytes(values.type) and not _look_like_text(values)
    found = ArrowSurvey(
        element,
        lengths,
        has_gaps=bool(values.null_count) or any(mask is not None for mask in flat.present),
        has_gaps_in_lists=bool(flat.counts and values.null_count),
        is_ragged=flat.has_only_empty_lists,
        is_huge=_is_huge(values),
        content="bytes" if is_binary else None,
        rows=len(column),
        values=values.nbytes if element == TEXT else len(values),
    )
    return ArrowSurvey().joined(found), flat


def survey(column: Any) -> ArrowSurvey:
    """Survey a column, including its declared categories and whether its bytes are images or sounds."""
    found, flat = _examine(column)
    found = replace(found, nbytes=column.nbytes)
    if flat and found.content:
        return replace(found, content=content_of_column(flat.values.drop_null()[:SNIFFED_VALUES].to_pylist()))
    if pa.types.is_dictionary(column.type) and found.element == TEXT:
        first = column.chunk(0) if isinstance(column, pa.ChunkedArray) and column.num_chunks else column
        declared = plain_array(first.dictionary).cast(pa.large_string()).to_pylist() if len(first) else []
        return replace(found, categories=tuple(dict.fromkeys(text for text in declared if text is not None)))
    return found


def convert(column: Any, wanted: ArrowSurvey) -> Array | Ragged:
    """Convert a column to the shape and type that ``wanted`` gives.

    Raises ``NeedsFullSurvey`` if it does not fit them.
    """
    if pa.types.is_floating(column.type) and isinstance(column, pa.Array) and not wanted.shape:
        return column.to_numpy(zero_copy_only=False).astype(wanted.dtype, copy=False)  # NaN where it is null
    found, flat = _examine(column)
    both = wanted.joined(found)
    if flat is None or both.refusal or (both.shape, both.dtype) != (wanted.shape, wanted.dtype):
        raise NeedsFullSurvey("A column's values have changed since they were surveyed. Run the same command again.")
    if wanted.content:
        return Ragged.of_bytes([data or b"" for data in flat.values.cast(pa.large_binary()).to_pylist()])
    if None in wanted.shape:
        return _as_ragged(flat, len(column), wanted)
    if flat.lengths is None:
        return np.full((len(column), *wanted.shape), None, wanted.dtype)
    values = _as_numpy(flat.values, wanted.dtype)
    if len(flat.present) < len(wanted.shape):  # a tensor is one list
        values = values.reshape(-1, *wanted.shape)
        return _with_missing_rows(values, flat.present[0])
    for length, present in zip(wanted.shape[::-1], flat.present[::-1]):
        values = _with_missing_rows(values.reshape(-1, length, *values.shape[1:]), present)
    return values


def _as_ragged(flat: FlatColumn, rows: int, wanted: ArrowSurvey) -> Ragged:
    if not flat.counts:
        return Ragged.with_gaps([None] * rows, wanted.dtype, wanted.shape)
    try:
        shapes = flat.row_shapes(wanted.shape)
    except UnusableColumn as refused:
        raise SourceError(f"Cannot take a column of lists: {refused}. Leave it out with --field.") from None
    return Ragged(_as_numpy(flat.values, wanted.dtype), offsets_of(shapes.prod(axis=1)), shapes)


def _with_missing_rows(values: Array, present: Array | None) -> Array:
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


def survey_all(batch: Any, found: dict[str, ArrowSurvey]) -> None:
    """Add every column of a record batch to the surveys in ``found``."""
    for name, column in leaves(batch):
        found[name] = found.get(name, ArrowSurvey()).joined(survey(column))


def leaf_types(schema: Any) -> dict[str, tuple[str, Any]]:
    """For each name that ``leaves`` would give: the top-level column that holds it, and its type."""
    found = {}
    for field in schema:
        for name, column in _leaves(field.name, pa.nulls(0, field.type), depth=0):
            if name in found:
                raise ValueError(f"two columns are named {name!r}")
            found[name] = field.name, column.type
    return found
