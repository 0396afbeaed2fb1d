"""Gathers the report's section that shows a few rows, as pictures or as a table of values."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.explore.batch_classes import evenly_spaced
from zarrloader.explore.layouts import functions_for
from zarrloader.explore.pictures import Picture, draw_photo
from zarrloader.manifest.labels import Labels
from zarrloader.store.large_rows import row_in_chunks, shape_if_large
from zarrloader.store.schema import Field
from zarrloader.store.store import Store
from zarrloader.text import format_shape, plural
from zarrloader.views import Table

#: This many rows fill two lines of the page's grid.
_SAMPLES = 6
#: A sample of up to this many values is listed, not drawn.
_MOST_LISTED_VALUES = 8
_MOST_DRAWN_FIELDS = 4
_MOST_DRAWN_VALUES = 1 << 22
_MOST_LISTED_FIELDS = 10


class Figure(NamedTuple):
    picture: Picture
    caption: str


class SamplesSection(NamedTuple):
    note: str
    figures: dict[str, list[Figure]]
    small_fields: Table | None


def samples_section(store: Store, label: str | None, labels: Labels) -> SamplesSection:
    places = np.unique(evenly_spaced(store.rows - len(store.erased) - 1, _SAMPLES))
    rows = places + np.searchsorted(store.erased - np.arange(len(store.erased)), places, "right")  # skip erased rows
    fields = [field for field in store.training_fields() if field.kind != "bytes"]
    drawn = [field for field in fields if None in field.shape or math.prod(field.shape) > _MOST_LISTED_VALUES]
    listed = [field for field in fields if field not in drawn]
    if drawn:  # next to pictures, the scalar fields are not worth a table
        listed = [field for field in listed if field.shape]

    def figure(field: Field, row: int) -> Figure:
        picture = _of_a_large_row(store, field, row) or _picture(field, store.dense(field, np.array([row]))[0])
        title = f"Row {row:,}"
        if label:
            title += f", {label} {labels.name(labels.codes[row])}"
        return Figure(picture, f"{title}. {picture.words}")

    return SamplesSection(
        note=f"{plural(len(rows), 'row')}, evenly spaced through the store.",
        figures={field.name: [figure(field, row) for row in rows.tolist()] for field in drawn[:_MOST_DRAWN_FIELDS]},
        small_fields=_values_table(store, listed[:_MOST_LISTED_FIELDS], rows) if listed else None,
    )


def _of_a_large_row(store: Store, field: Field, row: int) -> Picture | None:
    """Draw the centre of a row that is too large to read whole. The result is None for any other row."""
    if not shape_if_large(store, field, row) or not (stored := row_in_chunks(store, field, row)):
        return None
    sizes = list(stored.shape)
    while math.prod(sizes) > _MOST_DRAWN_VALUES:
        sizes[sizes.index(max(sizes))] //= 2
    box = tuple(slice((length - size) // 2, (length + size) // 2) for length, size in zip(stored.shape, sizes))
    picture = functions_for(field).draw(stored.gathered(box))
    part = f"Shape {format_shape(stored.shape)}, of which the central {format_shape(tuple(sizes))} is read."
    return picture._replace(words=f"{part} {picture.words}")


def _picture(field: Field, sample: Array | None) -> Picture:
    if sample is None or not sample.size:
        return Picture("It is empty.")
    if field.layout != "ragged":
        return functions_for(field).draw(sample)
    draw = draw_photo if field.decoding in ("rgb", "grey") else functions_for(field).draw
    picture = draw(sample)
    size = f"Length {len(sample):,}" if sample.ndim == 1 else f"Shape {format_shape(sample.shape)}"
    return picture._replace(words=f"{size}. {picture.words}")


def _values_table(store: Store, fields: list[Field], rows: Array) -> Table:
    columns = [[f"{row:,}" for row in rows.tolist()]]
    for field in fields:
        samples = store.decode(field, store.dense(field, rows)).reshape(len(rows), -1).tolist()
        columns.append([", ".join(map(_format_value, sample)) for sample in samples])
    return Table(["row", *(field.name for field in fields)], list(zip(*columns)))


def _format_value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
