"""Make every batch fit the fields that the first one, or the store, has set."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from zarrloader.arrays import TEXT
from zarrloader.errors import SourceError
from zarrloader.ingestion.objects.columns import Column
from zarrloader.ingestion.plan.agreement import type_name
from zarrloader.ingestion.plan.casting import NUMBER_KINDS, Cast
from zarrloader.rows import Rows, as_rows
from zarrloader.text import format_shape, listing
from zarrloader.writing.specs import FieldSpec


def require_same_fields(title: str, given: Sequence[str], first: Sequence[str]) -> None:
    if set(given) != set(first):
        raise SourceError(f"{title} has the fields {listing(given)}. Every batch needs {listing(first)}.")


def fitted(column: Column, spec: FieldSpec, title: str, model: str, may_round: bool = False) -> Column:
    """A column in a field's type, which must not change any value. ``model`` is what has set that type."""
    given = column.spec
    if (given.shape, given.dtype) != (spec.shape, spec.dtype) and spec.dtype.kind in "fcmMO" and is_all_missing(column):
        return Column(
            spec, column.rows, lambda start, stop: as_rows(np.full((stop - start, *spec.shape), None, spec.dtype))
        )
    kinds = {given.dtype.kind, spec.dtype.kind}
    if given.shape != spec.shape or (len(kinds) > 1 and not kinds <= NUMBER_KINDS):
        raise SourceError(
            f"{title} does not fit: a sample of {spec.name} is {_described(given)} there, and {_described(spec)} in "
            f"{model}. Make them agree."
        )
    if given.features and spec.features and given.features != spec.features:
        column = _in_order_of(spec.features, column, f"{title} does not fit {model}")
    cast = Cast(may_round, advice=f", its type in {model}. Give every value in one type that holds them all.")
    return converted(column, spec, cast, f"{title} does not fit: in {spec.name}")


def converted(column: Column, spec: FieldSpec, cast: Cast, where: str) -> Column:
    def read(start: int, stop: int) -> Rows:
        return column.read(start, stop).converted(lambda values: cast.apply(values, spec.dtype, where))

    return Column(spec, column.rows, column.read if column.spec.dtype == spec.dtype else read)


def with_declared_categories(specs: Sequence[FieldSpec], given: Mapping[str, Column]) -> list[FieldSpec]:
    return [
        replace(spec, categories=given[spec.name].spec.categories) if spec.name in given else spec for spec in specs
    ]


def _described(spec: FieldSpec) -> str:
    return f"{format_shape(spec.shape)} {type_name(spec.dtype)}"


def is_all_missing(column: Column) -> bool:
    """Then nothing has told its type: a list of None passes for text, and pandas makes NaN of missing text."""
    if column.spec.shape or column.spec.dtype.kind not in "fO":
        return False
    values = column.read(0, column.rows).to_dense()
    return all(value is None for value in values) if values.dtype == TEXT else bool(np.isnan(values).all())


def _in_order_of(features: tuple[str, ...], column: Column, problem: str) -> Column:
    given = column.spec.features or ()
    place = {name: number for number, name in enumerate(given)}
    if len(place) < len(given) or place.keys() != set(features):
        odd = listing(sorted(place.keys() ^ set(features)), 4)
        raise SourceError(f"{problem}: the features of {column.spec.name} differ ({odd}). Give the same ones.")
    order = np.array([place[name] for name in features])
    return column._replace(read=lambda start, stop: column.read(start, stop).columns(order))
