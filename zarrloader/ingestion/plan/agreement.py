"""Finds one shape and one type for a field that the values of all the sources fit.

If there is none, the error names two files that disagree. ``variables`` calls ``agree_on_field`` for each field.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from zarrloader.arrays import TEXT, DType, Shape, common_shape, fits
from zarrloader.casting import Cast, common_dtype
from zarrloader.errors import SourceError
from zarrloader.ingestion.plan.features import has_feature_names
from zarrloader.ingestion.plan.interpretation import FieldChoice, Interpretation
from zarrloader.ingestion.plan.naming import FieldNamer
from zarrloader.ingestion.plan.plan import FieldOrigin, PlannedField
from zarrloader.ingestion.plan.volumes import is_of_volumes, shape_for
from zarrloader.ingestion.recipe import RAGGED, TEXT_TYPES
from zarrloader.media import CONTENTS, Content, can_join, common_content
from zarrloader.sources.image_arrays import FIXED_AXES
from zarrloader.sources.nifti import IMAGE, SPATIAL_AXES
from zarrloader.sources.protocol import MOST_SAMPLE_BYTES, MOST_STREAMED_BYTES
from zarrloader.store.schema import sample_bytes
from zarrloader.store.store import Store
from zarrloader.text import format_shape
from zarrloader.writing.specs import FieldSpec, TextAs


class _Occurrence(NamedTuple):
    """A field's variable in one cohort of alike files."""

    url: str
    rows: int
    choice: FieldChoice

    @property
    def dtype(self) -> DType:
        return self.choice.example.variable.data.dtype

    @property
    def content(self) -> Content | None:
        elements = self.choice.example.variable.data.elements
        return elements.content if elements else None

    @property
    def has_own_shapes(self) -> bool:
        """Whether the variable is a list of arrays, such as a MATLAB cell array, whose samples may differ in size."""
        variable = self.choice.example.variable
        return bool(variable.data.elements or variable.cell_axes)

    @property
    def has_feature_names(self) -> bool:
        return len(self.choice.sample_shape) == 1 and has_feature_names(self.choice.example.variable, self.choice.axis)


def agree_on_field(interpretation: Interpretation, key: str, namer: FieldNamer, base: Store | None) -> PlannedField:
    """Plan the field that the interpretation calls ``key``. It keeps that name unless the name is taken or unsafe."""
    found = [
        _Occurrence(cohort.example.source_of(key).url, cohort.rows, cohort.choices[key])
        for cohort in interpretation.cohorts
        if key in cohort.choices
    ]
    first, variables = found[0], [each.choice.example.variable for each in found]
    asked = interpretation.recipe.dtypes.get(key)
    if nested := next((each for each in found if each.choice.example.is_nested(each.choice.axis)), None):
        raise SourceError(
            f"{nested.url}: a sample of {nested.choice.example.describe()} would be several arrays of different sizes. "
            "Choose a --sample-axis that makes each of them a sample, or another --field."
        )
    may_vary = asked in (RAGGED, *CONTENTS) or (
        base is not None and key in base.fields and None in base.fields[key].shape
    )
    shape = _agree_on_shape(key, found, may_vary, only_field=len(interpretation.variable_fields) == 1)
    if spatial := _spatial_axes(interpretation, key, first.choice):
        shape = shape_for(
            shape, base.fields.get(key) if base else None, len(found) < len(interpretation.cohorts), spatial
        )
    dtype, widened_by = _agree_on_dtype(key, found, may_be_text=asked in TEXT_TYPES)
    if len(found) < len(interpretation.cohorts) and dtype.kind in "biu" and None not in shape:
        dtype = np.dtype(np.float64)  # the rows of a file that lacks the column get NaN
    most = MOST_STREAMED_BYTES if variables[0].data.decodes_per_value(first.choice.axis) else MOST_SAMPLE_BYTES
    if 0 in shape or (dtype == TEXT and shape) or sample_bytes(shape, dtype) > most:
        raise SourceError(
            f"{first.url}: a sample of {first.choice.example.describe()} would be {format_shape(shape)}, and it must "
            f"be one text, or 1 byte to {most >> 30:,} GB of numbers. Choose another --sample-axis or --field."
        )
    identifiers = dtype == TEXT and any(variable.identifier for variable in variables)
    text_as = TextAs.STRINGS if identifiers else TextAs.AUTO
    content = common_content(key, {each.content: each.url for each in reversed(found)}, is_asked=asked in CONTENTS)
    return PlannedField(
        FieldSpec(namer.claim(key, shape), shape, dtype, text_as, content=content),
        FieldOrigin.VARIABLE,
        variable=interpretation.recipe.written_fields.get(key, variables[0].name),
        cast=Cast(advice=f" exactly, which it must share with {widened_by}. Choose a type with --dtype."),
        optional=variables[-1].role == "column",
        key=key,
        may_widen=bool(spatial),
    )


def _spatial_axes(interpretation: Interpretation, key: str, choice: FieldChoice) -> list[int]:
    """Return the spatial axes of a field of volumes, or of images stored as arrays.

    For other fields the list is empty.
    """
    variable = choice.example.variable
    if key in interpretation.image_arrays:
        return [axis for axis, each in enumerate(variable.labelled) if each.name not in FIXED_AXES]
    are_volumes = is_of_volumes(interpretation) and variable.path == IMAGE and choice.axis is None
    return list(range(len(SPATIAL_AXES))) if are_volumes else []


def _agree_on_shape(key: str, found: list[_Occurrence], may_vary: bool, only_field: bool) -> Shape:
    """Return the shape of the field's samples, with None for an axis whose length varies.

    Files that are one sample each may differ freely. Batches that differ in width are more often a mistake, so they are
    accepted only with ``may_vary``.
    """
    first = found[0]
    shape = first.choice.sample_shape
    if all(each.choice.sample_shape == shape for each in found):
        return shape
    full_shapes = {each.choice.example.full_sample_shape(each.choice.axis) for each in found}
    same_axes = len(set(map(len, full_shapes))) == 1
    whole_samples = all(each.choice.axis is None for each in found) or any(each.has_own_shapes for each in found)
    if same_axes and (may_vary or whole_samples):
        return common_shape(full_shapes)
    for other in found:
        other_shape = other.choice.sample_shape
        # ``features`` lines those up by name later
        if other_shape == shape or (first.has_feature_names and other.has_feature_names):
            continue
        if only_field and other.rows == first.rows > 1 and len(shape) != len(other_shape):
            raise SourceError(
                f"Samples of {key} differ in shape: {shape} in {first.url} and {other_shape} in {other.url}. If these "
                "are inputs and labels of the same rows, give each a field, as in --field x=X.npy --field y=y.npy."
            )
        step = "Give them the same number of axes, or choose other variables with --field."
        if same_axes:
            step = (
                "If each array is one sample, give --sample-axis none, and if the samples run along another axis, its "
                f"number. If they are right as they are, give --dtype {key}={RAGGED}."
            )
        raise SourceError(
            f"Samples of {key} differ in shape: {shape} in {first.url}, from {first.choice.example.describe()}, and "
            f"{other_shape} in {other.url}, from {other.choice.example.describe()}. {step}"
        )
    return shape


def _agree_on_dtype(key: str, found: list[_Occurrence], may_be_text: bool) -> tuple[DType, str]:
    """Return the type that holds every source's values, and the URL of the last source that made it wider."""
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


def described(spec: FieldSpec) -> str:
    """Describe one sample of a field, for a message."""
    if spec.content == "pillow":
        return "an image (pixels, as Pillow decodes them for a store of format 1 or 2)"
    if spec.content:
        return spec.content if spec.content in ("bytes", "audio") else f"an image ({spec.content})"
    return f"{format_shape(spec.shape)} {type_name(spec.dtype)}"


def fits_into(given: FieldSpec, field: FieldSpec) -> bool:
    """Whether the ``given`` samples have the field's shape and kind of content. Their number type may still differ."""
    is_single_value = given.shape == () and field.is_ragged and fits((1,) * len(field.shape), field.shape)
    is_raw_bytes = given.content is None and given.dtype == np.uint8 and field.content is not None
    same_meaning = is_raw_bytes or can_join(given.content, field.content)
    return same_meaning and (is_single_value or fits(given.shape, field.shape))
