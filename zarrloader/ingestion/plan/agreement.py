"""One shape and type for a field that all the sources fit, or an error that names two that do not."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from zarrloader.arrays import TEXT, DType
from zarrloader.errors import SourceError
from zarrloader.ingestion.plan.casting import Cast, common_dtype
from zarrloader.ingestion.plan.features import has_feature_names
from zarrloader.ingestion.plan.naming import Namer
from zarrloader.ingestion.plan.plan import Origin, PlannedField
from zarrloader.ingestion.plan.reading import Choice, Reading
from zarrloader.ingestion.recipe import TEXT_TYPES
from zarrloader.store.schema import sample_bytes
from zarrloader.text import format_shape
from zarrloader.writing.specs import FieldSpec, TextAs

_MOST_SAMPLE_BYTES = 1 << 30


class _Occurrence(NamedTuple):
    """A field in one cohort."""

    url: str
    rows: int
    choice: Choice

    @property
    def dtype(self) -> DType:
        return self.choice.example.variable.data.dtype

    @property
    def has_feature_names(self) -> bool:
        return len(self.choice.sample_shape) == 1 and has_feature_names(self.choice.example.variable, self.choice.axis)


def agree_on_field(reading: Reading, key: str, namer: Namer) -> PlannedField:
    """``key`` is the field's name in the reading. It keeps it if the namer allows."""
    found = [
        _Occurrence(cohort.example.source_of(key).url, cohort.rows, cohort.choices[key])
        for cohort in reading.cohorts
        if key in cohort.choices
    ]
    first, variables = found[0], [each.choice.example.variable for each in found]
    shape = _agree_on_shape(key, found, only_field=len(reading.variable_fields) == 1)
    dtype, widened_by = _agree_on_dtype(key, found, may_be_text=reading.recipe.dtypes.get(key) in TEXT_TYPES)
    if len(found) < len(reading.cohorts) and dtype.kind in "biu":
        dtype = np.dtype(np.float64)  # room for NaN where a file lacks the column
    if 0 in shape or (dtype == TEXT and shape) or sample_bytes(shape, dtype) > _MOST_SAMPLE_BYTES:
        raise SourceError(
            f"{first.url}: a sample of {first.choice.example.describe()} would be {format_shape(shape)}, and it must "
            "be one text, or 1 byte to 1 GB of numbers. Choose another --sample-axis or --field."
        )
    identifiers = dtype == TEXT and any(variable.identifier for variable in variables)
    return PlannedField(
        FieldSpec(namer.claim(key, shape), shape, dtype, TextAs.STRINGS if identifiers else TextAs.AUTO),
        Origin.VARIABLE,
        variable=reading.recipe.fields.get(key, variables[0].name),
        cast=Cast(advice=f" exactly, which it must share with {widened_by}. Choose a type with --dtype."),
        optional=variables[-1].role == "column",
    )


def _agree_on_shape(key: str, found: list[_Occurrence], only_field: bool) -> tuple[int, ...]:
    first = found[0]
    shape = first.choice.sample_shape
    for other in found:
        other_shape = other.choice.sample_shape
        if other_shape == shape or (first.has_feature_names and other.has_feature_names):  # those are aligned later
            continue
        if only_field and other.rows == first.rows > 1 and len(shape) != len(other_shape):
            raise SourceError(
                f"Samples of {key} differ in shape: {shape} in {first.url} and {other_shape} in {other.url}. If these "
                "are inputs and labels of the same rows, give each a field, as in --field x=X.npy --field y=y.npy."
            )
        raise SourceError(
            f"Samples of {key} differ in shape: {shape} in {first.url}, from {first.choice.example.describe()}, and "
            f"{other_shape} in {other.url}, from {other.choice.example.describe()}. If the samples run along another "
            "axis, give --sample-axis; otherwise pad or crop them, or choose other variables with --field."
        )
    return shape


def _agree_on_dtype(key: str, found: list[_Occurrence], may_be_text: bool) -> tuple[DType, str]:
    """The type, and the last source that made it wider."""
    dtype, widened_by = found[0].dtype, found[0].url
    for other in found:
        both = common_dtype(dtype, other.dtype)
        if both is None and not may_be_text:
            raise SourceError(
                f"{key} is {type_name(dtype)} in {found[0].url} and {type_name(other.dtype)} in {other.url}. "
                f"Make them agree, or keep both as text with --dtype {key}=category."
            )
        both = TEXT if both is None else both
        if both != dtype:
            dtype, widened_by = both, other.url
    return dtype, widened_by


def type_name(dtype: DType) -> str:
    return "text" if dtype == TEXT else dtype.name
