"""What the batches of a mix look like, from what its sources' would. Whatever differs in meaning is refused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from zarrloader.arrays import DType, Shape, common_shape
from zarrloader.errors import UsageError
from zarrloader.loader.batch_spec import BatchSpec, RandomTransform
from zarrloader.loader.shaping import Form
from zarrloader.loader.split_stream import SplitStream
from zarrloader.store.schema import SOURCE, Field, field_type
from zarrloader.text import format_shape, listing, notice

Sources = Mapping[str, SplitStream]


@dataclass(frozen=True)
class EachItsOwn:
    """Gives each sample to the ``sample_transform`` of its source."""

    functions: tuple[RandomTransform | None, ...]

    def __call__(self, sample: dict[str, Any], rng: np.random.Generator) -> Any:
        function = self.functions[sample.pop(SOURCE)]
        return sample if function is None else function(sample, rng)


def agreed(option: str, values: Mapping[str, Any], remedy: str = "Give them the same.") -> Any:
    """The value that all the sources have."""
    (first, value), *others = values.items()
    for name, other in others:
        if other != value:
            raise UsageError(
                f"The loaders {first!r} and {name!r} differ in {option} ({_shown(value)} and {_shown(other)}), and "
                f"their rows share each batch. {remedy}"
            )
    return value


def _shown(value: Any) -> str:
    return getattr(value, "__name__", None) or str(value)


def mixed_spec(sources: Sources, pad_to: int | None, transform: Any, augment: Any) -> BatchSpec:
    specs = {name: source.spec for name, source in sources.items()}
    for name, source in sources.items():
        if source.traversal.measures:
            option = "max_tokens" if source.traversal.has_token_budget else "group_by_length"
            raise UsageError(
                f"The loader {name!r} has {option}, and a mix takes rows whatever their length. Leave it out."
            )
    for option in ("ragged", "max_length", "pad_multiple", "image_size"):
        agreed(option, {name: getattr(spec.shaping, option) for name, spec in specs.items()})
    names = _shared_fields(specs)
    fields, forms = mixed_fields(sources, names)
    own_functions = tuple(spec.sample_transform for spec in specs.values())
    first = next(iter(specs.values()))
    return BatchSpec(
        fields,
        return_rows=any(spec.return_rows for spec in specs.values()),
        sparse=_is_sparse(specs, fields),
        pad_to=pad_to,
        transform=_function("transform", transform, specs),
        needed=tuple(name for name in names if any(name in spec.needed for spec in specs.values())),
        shaping=replace(first.shaping, measured=tuple(name for name in first.shaping.measured if name in names)),
        forms=forms,
        sample_transform=EachItsOwn(own_functions) if any(own_functions) else None,
        augment=_function("augment", augment, specs),
        with_sources=True,
    )


def _is_sparse(specs: Mapping[str, BatchSpec], fields: Sequence[Field]) -> bool:
    is_sparse = bool(agreed("sparse", {name: spec.sparse for name, spec in specs.items()}))
    for field in fields if is_sparse else ():
        layouts = {name: _field_in(spec, field.name).layout for name, spec in specs.items()}
        agreed(f"the layout of {field.name}", layouts, "Leave sparse out.")
    return is_sparse


def _function(option: str, given: Any, specs: Mapping[str, BatchSpec]) -> Any:
    remedy = f"Give mix one {option}, which sees batch[{SOURCE!r}], or give each loader a sample_transform."
    shared = agreed(option, {name: getattr(spec, option) for name, spec in specs.items()}, remedy)
    if given is not None and (shared is not None or not callable(given)):
        raise UsageError(f"The {option} of a mix must be a function, and its loaders must then have none.")
    return shared if given is None else given


def _shared_fields(specs: Mapping[str, BatchSpec]) -> list[str]:
    own = {name: [field.name for field in spec.fields] for name, spec in specs.items()}
    shared = [field for field in next(iter(own.values())) if all(field in fields for fields in own.values())]
    for name, spec in specs.items():
        others = [field for field in own[name] if field not in shared]
        if others and (spec.needed or not shared):
            raise UsageError(
                f"The loader {name!r} has {listing(others)}, which not all the others have. Give them the same "
                "fields, and store one that is lacking with add_fields."
            )
        if others:
            notice(f"The mix leaves out {listing(others)} of {name!r}, which not all its loaders have.")
    return shared


def _field_in(spec: BatchSpec, name: str) -> Field:
    return spec.as_given(next(field for field in spec.fields if field.name == name))


def mixed_fields(sources: Sources, names: Sequence[str]) -> tuple[tuple[Field, ...], tuple[Form, ...]]:
    """As batches have them. Those that the version of a source lacks are left out."""
    specs = {title: source.in_this_version(source.spec) for title, source in sources.items()}
    names = [name for name in names if all(name in spec.keys for spec in specs.values())]
    fields = tuple(_mixed_field(name, sources, specs) for name in names)
    forms = [[form for spec in specs.values() for form in spec.forms if form.name == name] for name in names]
    return fields, tuple(map(_mixed_form, filter(None, forms)))


def _mixed_field(name: str, sources: Sources, specs: Mapping[str, BatchSpec]) -> Field:
    given = {title: _field_in(spec, name) for title, spec in specs.items()}
    kinds = {title: field_type(field) if field.kind == "image" else field.kind for title, field in given.items()}
    agreed(f"what {name} holds", kinds, "Leave it out of fields, or store it alike with --dtype.")
    first = next(iter(given.values()))
    layouts = {field.layout for field in given.values()}
    # Rows of any size need only the same number of axes.
    shapes = {
        title: format_shape((None,) * len(field.shape) if field.layout == "ragged" else field.shape)
        for title, field in given.items()
    }
    agreed(f"the shape of {name}", shapes, "Choose the same columns with features, or leave it out of fields.")
    _require_same_features(name, sources)
    return replace(
        first,
        shape=common_shape(field.shape for field in given.values()),
        dtype=_common_dtype(name, {title: field.dtype for title, field in given.items()}),
        layout=first.layout if len(layouts) == 1 else "dense",
    )


def _require_same_features(name: str, sources: Sources) -> None:
    named = {}
    for title, source in sources.items():
        columns = source.spec.conversion_of(name).columns
        if (features := source.traversal.split.store.features(name)) is not None:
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


def _mixed_form(forms: Sequence[Form]) -> Form:
    shapes = [form.shape for form in forms]
    shape: Shape = common_shape(shapes) if len(set(map(len, shapes))) == 1 else ()
    # Masks from stores of several formats must have the same numbers for the same classes.
    first = next((form for form in forms if form.content != "pillow"), forms[0])
    return first._replace(shape=shape, mean_values=fmean(form.mean_values for form in forms))
