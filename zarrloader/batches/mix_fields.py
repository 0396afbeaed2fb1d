"""Works out the fields of a mix from the fields of its sources.

The sources' rows share each batch, so they must agree in kind, shape, features and static variables. Number types are
widened to a common one. Any difference in meaning is refused when the mix is made.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from zarrloader.arrays import Array, DType, Shape, are_exactly_equal, common_shape
from zarrloader.batches.features import FeatureSelection, SelectedAxis, labels_in_words, places_among
from zarrloader.batches.key_fields import KeyFields
from zarrloader.batches.source import StoreSource
from zarrloader.batches.spec import RaggedForm
from zarrloader.errors import UsageError
from zarrloader.store.schema import Field, field_type
from zarrloader.text import format_shape


def common_value(option: str, values: Mapping[str, Any], remedy: str = "Give both the same value.") -> Any:
    """The value of an option that all the sources must share. ``values`` is by source name. Raises if two differ."""
    (first, value), *others = values.items()
    for name, other in others:
        if other != value:
            raise _differing(option, {first: value, name: other}, remedy)
    return value


def _differing(option: str, two: Mapping[str, Any], remedy: str) -> UsageError:
    (first, value), (second, other) = two.items()
    return UsageError(
        f"The loaders {first!r} and {second!r} differ in {option} ({value} and {other}), and their rows share "
        f"each batch. {remedy}"
    )


def mixed_field(name: str, sources: Mapping[str, StoreSource], stays_sparse: bool) -> Field:
    """The field that one key has in the batches of a mix."""
    given = {title: source.field_in_batch(name) for title, source in sources.items()}
    kinds = {title: field_type(field) if field.kind == "image" else field.kind for title, field in given.items()}
    common_value(f"what {name} holds", kinds, "Leave it out of fields, or store it alike with --dtype.")
    layouts = {title: field.layout for title, field in given.items()}
    if stays_sparse:
        common_value(f"the layout of {name}", layouts, "Leave sparse out.")
    in_sample = {title: source.samples.rows_for(name) for title, source in sources.items()}
    # Rows that are stored as whole sequences can go with sequences of rows.
    if "ragged" in layouts.values() or len({field.shape for field in given.values()}) > 1:
        common_value("the rows in a sample", in_sample, "Give them the same sequence or offsets.")
    # Rows of any size need only the same number of axes.
    shapes = {
        title: format_shape((None,) * len(field.shape) if field.layout == "ragged" else field.shape)
        for title, field in given.items()
    }
    common_value(f"the shape of {name}", shapes, "Choose the same columns with features, or leave it out of fields.")
    _require_same_features(name, sources)
    first = next(iter(given.values()))
    return replace(
        first,
        shape=common_shape(field.shape for field in given.values()),
        dtype=_common_dtype(name, {title: field.dtype for title, field in given.items()}),
        layout=first.layout if len(set(layouts.values())) == 1 else "dense",
    )


def _require_same_features(name: str, sources: Mapping[str, StoreSource]) -> None:
    """Compare the names and labels of a key's axes, from the last axis on, since a sequence adds a leading axis."""
    given = {title: source.selection(name).given[::-1] for title, source in sources.items()}
    for each in zip(*given.values()):
        axes = dict(zip(given, each))
        names = {title: axis.name for title, axis in axes.items() if axis.name is not None}
        # Two sources may well have other words for one axis, such as lat and latitude.
        if any(axis.name in names.values() for title in names for axis in given[title] if axis is not axes[title]):
            common_value(f"the axes of {name}", names, "Store them in the same order, or leave it out of fields.")
        labelled = [(title, axis) for title, axis in axes.items() if axis.labels is not None]
        for other in labelled[1:]:
            _require_same_labels(name, dict([labelled[0], other]))


def _require_same_labels(name: str, axes: Mapping[str, SelectedAxis]) -> None:
    first, second = axes.values()
    assert first.labels is not None and second.labels is not None
    places = places_among(first.labels, second.labels)
    differ, are_others = np.flatnonzero(places != np.arange(len(places))), (places < 0).any()
    if not len(differ) or (are_others and first.takes_any_labels and second.takes_any_labels):
        return
    key = first.number if first.name is None else first.name
    remedy = f"Give each the same list in features, as in {{{name!r}: {{{key!r}: [...]}}}}."
    if are_others:
        remedy += " If they are meant to differ, as regions do, give each slice(None) in place of the list."
    labels = (labels_in_words(each[differ[0] :][:1]) for each in (first.labels, second.labels))
    raise _differing(f"the {first.name or 'features'} of {name}", dict(zip(axes, labels)), remedy)


def mixed_key_fields(sources: Sequence[StoreSource]) -> KeyFields:
    """The field and axes behind each key.

    If the sources have different features for a key, its axes are left unknown.
    """
    by_key = {}
    shared = (key for key in sources[0].fields if all(key in source.fields for source in sources))
    for key in (*shared, *sources[0].statics):
        first, *others = (source.selection(key) for source in sources)
        are_alike = all(
            len(first.axes) == len(other.axes) and all(map(_have_same_entries, first.axes, other.axes))
            for other in others
        )
        by_key[key] = first if are_alike else FeatureSelection(first.field, ())
    return KeyFields(by_key)


def _have_same_entries(first: SelectedAxis, second: SelectedAxis) -> bool:
    if first.labels is None or second.labels is None:
        return first.chosen == second.chosen
    return np.array_equal(places_among(first.labels, second.labels), np.arange(len(first.labels)))


def _common_dtype(name: str, dtypes: Mapping[str, DType]) -> DType:
    """A type that holds every source's values exactly. NumPy's choice for 64-bit integers beside floats would not."""
    common = np.result_type(*dtypes.values())
    has_long_integers = any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in dtypes.values())
    if (has_long_integers and common.kind in "fc") or common.kind in "mM":
        common_value(f"the type of {name}", dtypes, "Give them the same with dtype, or leave it out of fields.")
    return common


def mixed_statics(sources: Mapping[str, StoreSource]) -> Mapping[str, Array]:
    """The static variables of a mix. A batch has each only once, so all the sources must have the same values."""
    (first, source), *others = sources.items()
    for title, other in others:
        for name in source.statics.keys() | other.statics.keys():
            ours, theirs = source.statics.get(name), other.statics.get(name)
            if ours is None or theirs is None or not are_exactly_equal(ours, theirs):
                raise UsageError(
                    f"The loaders {first!r} and {title!r} do not have the same {name}, which a batch has once for all "
                    "its rows. Name it in the fields of both or of neither. If its values differ, leave it out, and "
                    "look them up by each row's _source."
                )
    return source.statics


def mixed_origin_axes(sources: Mapping[str, StoreSource]) -> int:
    """How many axes the origins of patches have. Whole rows can be mixed with patches, and get the origin zero."""
    counts = {title: source.samples.origin_axes for title, source in sources.items() if source.samples.origin_axes}
    return (
        int(common_value("the axes of a patch", counts, "Give them the same, or leave return_rows out."))
        if counts
        else 0
    )


def mixed_form(forms: Sequence[RaggedForm]) -> RaggedForm:
    shapes = [form.shape for form in forms]
    shape: Shape = common_shape(shapes) if len(set(map(len, shapes))) == 1 else ()
    # Masks from stores of several formats must have the same numbers for the same classes.
    first = next((form for form in forms if form.content != "pillow"), forms[0])
    return first._replace(shape=shape, mean_values=fmean(form.mean_values for form in forms))
