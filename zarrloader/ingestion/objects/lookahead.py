"""Looks at the first few batches together before it settles the fields' shapes.

A single small batch may happen to have samples of one size, although the data's samples differ in size.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from zarrloader.arrays import common_shape
from zarrloader.casting import Cast
from zarrloader.ingestion.objects.columns import GivenColumn
from zarrloader.ingestion.objects.containers import GivenBatch
from zarrloader.ingestion.objects.fitting import converted, is_blank
from zarrloader.rows.streamed import is_large
from zarrloader.writing.geometry import laid_out

#: This many rows are enough to show whether samples differ in size. They are held back unless they are too large.
LOOKAHEAD_ROWS = 256


def with_settled_shapes(batches: Iterator[tuple[str, GivenBatch]]) -> Iterator[tuple[str, GivenBatch]]:
    """The same batches. The first one, which sets the fields, is given shapes that the next few batches fit too."""
    held: list[tuple[str, GivenBatch]] = []
    rows, size = 0, 0.0
    for title, batch in batches:
        rows += batch.rows
        size += batch.rows * sum(column.spec.row_bytes for column in batch.columns)
        first = held[0][1] if held else batch
        if rows >= LOOKAHEAD_ROWS or is_large(size) or not any(column.may_vary for column in first.columns):
            held.append((title, batch))
            break
        held.append((title, batch._replace(columns=[_copied(column) for column in batch.columns])))
    if len(held) > 1:
        title, first = held[0]
        everywhere = [column for _, batch in held for column in batch.columns]
        held[0] = title, first._replace(columns=[_widened(column, everywhere) for column in first.columns])
    while held:
        yield held.pop(0)
    yield from batches


def _copied(column: GivenColumn) -> GivenColumn:
    """A column that holds a copy of its values, because a generator may reuse its arrays."""
    rows = column.read(0, column.rows).copy()
    return column._replace(read=lambda start, stop: rows[start:stop])


def _widened(column: GivenColumn, everywhere: Sequence[GivenColumn]) -> GivenColumn:
    alike = [each for each in everywhere if each.spec.name == column.spec.name]
    telling = [each for each in alike if each.spec.shape and not is_blank(each.spec)]
    if not column.may_vary or len({len(each.spec.shape) for each in telling}) != 1:
        return column
    shape = common_shape(each.spec.shape for each in telling)
    if None not in shape and any(is_blank(each.spec) for each in alike):
        shape = (None, *shape[1:])
    if None not in shape:
        return column
    mean_values = sum(each.mean_values * each.rows for each in alike) / sum(each.rows for each in alike)
    spec = replace(telling[0].spec, shape=shape, mean_values=mean_values, features=None)
    if is_blank(column.spec):
        return GivenColumn(spec, column.rows, lambda start, stop: laid_out(spec).layout.missing(stop - start))
    return converted(column, spec, Cast(), f"In {spec.name}").with_spec(mean_values=mean_values)
