"""Converts each batch to the fields' types, which the first batch or the store has set, or says why it does not fit."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from zarrloader.arrays import TEXT, fits
from zarrloader.casting import NUMBER_KINDS, Cast
from zarrloader.errors import SourceError
from zarrloader.ingestion.objects.columns import GivenColumn
from zarrloader.ingestion.plan.agreement import described, fits_into
from zarrloader.ingestion.recipe import RAGGED
from zarrloader.media import with_decoded_shapes
from zarrloader.media.errors import UndecodableRow
from zarrloader.rows import Ragged, Rows, as_ragged, as_rows
from zarrloader.text import listing
from zarrloader.writing.geometry import laid_out
from zarrloader.writing.specs import FieldSpec


def require_same_fields(title: str, given: Sequence[str], first: Sequence[str]) -> None:
    if set(given) != set(first):
        raise SourceError(f"{title} has the fields {listing(given)}. Every batch needs {listing(first)}.")


def fitted(column: GivenColumn, spec: FieldSpec, title: str, model: str, may_round: bool = False) -> GivenColumn:
    """Convert a column to a field's type, and raise if that would change a value.

    For messages, ``title`` names the batch, and ``model`` names what has set the type.
    """
    given = column.spec
    if spec.is_ragged and (is_blank(given) or is_all_missing(column)):
        return GivenColumn(spec, column.rows, lambda start, stop: laid_out(spec).layout.missing(stop - start))
    if (given.shape, given.dtype) != (spec.shape, spec.dtype) and spec.dtype.kind in "fcmMO" and is_all_missing(column):
        return GivenColumn(
            spec, column.rows, lambda start, stop: as_rows(np.full((stop - start, *spec.shape), None, spec.dtype))
        )
    kinds = {given.dtype.kind, spec.dtype.kind}
    if not fits_into(given, spec) or (len(kinds) > 1 and not kinds <= NUMBER_KINDS):
        step = "Make them agree."
        if len(given.shape) == len(spec.shape) and not fits(given.shape, spec.shape) and not spec.content:
            asking = f'in zl.write with dtype={{"{spec.name}": "{RAGGED}"}}'
            step = (
                f"Make them agree, or let those sizes differ too, {asking}."
                if spec.is_ragged
                else "Make them agree, or let lengths differ from the start: with a list of arrays of different "
                f"lengths, or {asking}."
            )
        raise SourceError(
            f"{title} does not fit: a sample of {spec.name} is {described(given)} there, and {described(spec)} in "
            f"{model}. {step}"
        )
    if given.features and spec.features and given.features != spec.features:
        column = _in_order_of(spec.features, column, f"{title} does not fit {model}")
    cast = Cast(may_round, advice=f", its type in {model}. Give every value in one type that holds them all.")
    column = converted(column, spec, cast, f"{title} does not fit: in {spec.name}")
    return _examined(column, title, given.content_is_asked) if spec.content else column


def is_blank(spec: FieldSpec) -> bool:
    """Whether a column has only empty lists or empty bytes, from which no type can be told."""
    return spec.shape == (None,) and not spec.mean_values


def _examined(column: GivenColumn, title: str, is_asked: bool) -> GivenColumn:
    name = column.spec.name

    def read(start: int, stop: int) -> Rows:
        files = as_ragged(column.read(start, stop), 1).in_memory()
        assert isinstance(files, Ragged)
        try:
            return with_decoded_shapes(files, column.spec.content, is_asked)
        except UndecodableRow as error:
            cause = as_keywords(error.cause.replace("FIELD", name))
            raise SourceError(
                f"{title}: in entry {start + error.row:,} of {name}, {cause}. "
                f'To store the field undecoded, give dtype={{"{name}": "bytes"}}. '
                "add_fields has no dtype, and takes decoded arrays."
            ) from None

    return column._replace(read=read)


def as_keywords(advice: str) -> str:
    """Reword advice that names command-line options, such as ``--dtype``, for a Python call."""
    return re.sub(r"--dtype (.+?)=(\w+)", r'dtype={"\1": "\2"}', advice).replace("--overwrite", "overwrite=True")


def converted(column: GivenColumn, spec: FieldSpec, cast: Cast, where: str) -> GivenColumn:
    def read(start: int, stop: int) -> Rows:
        rows = column.read(start, stop)
        if spec.is_ragged:
            rows = as_ragged(rows, len(spec.shape))
        if isinstance(rows, Ragged) and column.gaps is not None and column.gaps[start:stop].any():
            samples = [None if absent else each for each, absent in zip(rows.samples(), column.gaps[start:stop])]
            rows = Ragged.with_gaps(samples, rows.dtype, spec.shape)
        return (
            rows if rows.dtype == spec.dtype else rows.converted(lambda values: cast.apply(values, spec.dtype, where))
        )

    if spec.is_ragged:
        return GivenColumn(replace(spec, mean_values=column.mean_values), column.rows, read)
    return column._replace(spec=spec, read=read)


def with_declared_categories(specs: Sequence[FieldSpec], given: Mapping[str, GivenColumn]) -> list[FieldSpec]:
    return [
        replace(spec, categories=given[spec.name].spec.categories) if spec.name in given else spec for spec in specs
    ]


def is_all_missing(column: GivenColumn) -> bool:
    """Whether all values are missing.

    The column's dtype then means nothing, since a list of None looks like text, and pandas turns missing text into NaN.
    """
    if column.spec.shape or column.spec.dtype.kind not in "fO":
        return False
    values = column.read(0, column.rows).to_dense()
    return all(value is None for value in values) if values.dtype == TEXT else bool(np.isnan(values).all())


def _in_order_of(features: tuple[str, ...], column: GivenColumn, problem: str) -> GivenColumn:
    given = column.spec.features or ()
    place = {name: number for number, name in enumerate(given)}
    if len(place) < len(given) or place.keys() != set(features):
        odd = listing(sorted(place.keys() ^ set(features)), 4)
        raise SourceError(f"{problem}: the features of {column.spec.name} differ ({odd}). Give the same ones.")
    order = np.array([place[name] for name in features])
    return column._replace(read=lambda start, stop: column.read(start, stop).columns(order))
