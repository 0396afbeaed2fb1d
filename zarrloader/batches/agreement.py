"""The fields of a mix, from those of its sources. Whatever differs in meaning is refused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from zarrloader.arrays import Array, DType, Shape, common_shape, is_equal
from zarrloader.batches.source import Source
from zarrloader.batches.spec import Form
from zarrloader.errors import UsageError
from zarrloader.store.schema import Field, field_type
from zarrloader.text import format_shape


def agreed(option: str, values: Mapping[str, Any], remedy: str = "Give them the same.") -> Any:
    """The value that all the sources have."""
    (first, value), *others = values.items()
    for name, other in others:
        if other != value:
            raise UsageError(
                f"The loaders {first!r} and {name!r} differ in {option} ({value} and {other}), and their rows share "
                f"each batch. {remedy}"
            )
    return value


def mixed_field(name: str, sources: Mapping[str, Source], stays_sparse: bool) -> Field:
    given = {title: source.as_given(name) for title, source in sources.items()}
    kinds = {title: field_type(field) if field.kind == "image" else field.kind for title, field in given.items()}
    agreed(f"what {name} holds", kinds, "Leave it out of fields, or store it alike with --dtype.")
    layouts = {title: field.layout for title, field in given.items()}
    if stays_sparse:
        agreed(f"the layout of {name}", layouts, "Leave sparse out.")
    in_sample = {title: source.samples.rows_for(name) for title, source in sources.items()}
    # Rows that are stored as whole sequences can go with sequences of rows.
    if "ragged" in layouts.values() or len({field.shape for field in given.values()}) > 1:
        agreed("the rows in a sample", in_sample, "Give them the same sequence or offsets.")
    # Rows of any size need only the same number of axes.
    shapes = {
        title: format_shape((None,) * len(field.shape) if field.layout == "ragged" else field.shape)
        for title, field in given.items()
    }
    agreed(f"the shape of {name}", shapes, "Choose the same columns with features, or leave it out of fields.")
    _require_same_features(name, sources)
    first = next(iter(given.values()))
    return replace(
        first,
        shape=common_shape(field.shape for field in given.values()),
        dtype=_common_dtype(name, {title: field.dtype for title, field in given.items()}),
        layout=first.layout if len(set(layouts.values())) == 1 else "dense",
    )


def _require_same_features(name: str, sources: Mapping[str, Source]) -> None:
    named = {}
    for title, source in sources.items():
        columns = source.conversion(name).columns
        if (features := source.samples.store.features(source.fields[name].name)) is not None:
            named[title] = features if columns is None else features[list(columns)]
    for column in zip(*named.values()):
        agreed(f"the features of {name}", dict(zip(named, column)), "Give each the same names in features.")


def _common_dtype(name: str, dtypes: Mapping[str, DType]) -> DType:
    """One that holds every value of each. NumPy's choice for 64-bit integers beside floats does not."""
    common = np.result_type(*dtypes.values())
    has_long_integers = any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in dtypes.values())
    if (has_long_integers and common.kind in "fc") or common.kind in "mM":
        agreed(f"the type of {name}", dtypes, "Give them the same with dtype, or leave it out of fields.")
    return common


def mixed_statics(sources: Mapping[str, Source]) -> Mapping[str, Array]:
    """A batch has each of them once, so all the sources must have the same."""
    (first, source), *others = sources.items()
    for title, other in others:
        for name in source.statics.keys() | other.statics.keys():
            ours, theirs = source.statics.get(name), other.statics.get(name)
            if ours is None or theirs is None or not is_equal(ours, theirs):
                raise UsageError(
                    f"The loaders {first!r} and {title!r} do not have the same {name}, which a batch has once for all "
                    "its rows. Name it in the fields of both or of neither. If it differs, choose it by _source."
                )
    return source.statics


def mixed_form(forms: Sequence[Form]) -> Form:
    shapes = [form.shape for form in forms]
    shape: Shape = common_shape(shapes) if len(set(map(len, shapes))) == 1 else ()
    # Masks from stores of several formats must have the same numbers for the same classes.
    first = next((form for form in forms if form.content != "pillow"), forms[0])
    return first._replace(shape=shape, mean_values=fmean(form.mean_values for form in forms))
