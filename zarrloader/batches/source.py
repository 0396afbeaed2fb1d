"""What a loader takes from one store, and how the rows that were read become the values of its samples."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import Array, DType, Shape, object_array, spans
from zarrloader.batches.features import FeatureSelection, select, select_all
from zarrloader.batches.spec import BATCH_CODES, PLACE, RaggedForm, RowsByKey
from zarrloader.casting import Cast
from zarrloader.errors import UsageError
from zarrloader.media import images
from zarrloader.rows import Dense, Ragged, Rows, Text, as_rows
from zarrloader.samples.base import Samples
from zarrloader.store.axes import static_field
from zarrloader.store.schema import ORIGIN, ROW, Field, LayoutName, content_of
from zarrloader.store.sizes import decoded_size, first_image
from zarrloader.store.store import Store
from zarrloader.text import listing

#: Consecutive samples among some that were read: all that was read, and the range's start and stop.
SampleRange = tuple[RowsByKey, int, int]
#: A key for samples of several rows. It says for each sample where its rows lie among the rows that were read.
ROW_PLACES = "_row_places"
#: A key for the source of a mix. A sample's slot is its index among all that this rank gets in the mix's pass.
SLOT = "_slot"
_ABOUT_SAMPLES = frozenset({ROW, ORIGIN, PLACE, SLOT})

_CAST = Cast(may_round=True, advice=": it would overflow or lose a fraction. Choose a wider dtype.")


class Conversion(NamedTuple):
    """A field's ``features``, ``dtype`` and ``categories``."""

    features: Any = None
    dtype: DType | None = None
    categories: tuple[str, ...] | None = None


@dataclass(frozen=True, eq=False)
class StoreSource:
    """One store's part in a loader: its samples, the keys that they give, and each key's conversion.

    A mix has several.
    """

    samples: Samples
    #: The keys in a batch. An earlier version of the store may lack the fields of some.
    names: tuple[str, ...]
    conversions: Mapping[str, Conversion]
    #: The static variables that go into every batch, with their conversions applied.
    statics: Mapping[str, Array]

    def with_samples(self, samples: Samples) -> StoreSource:
        return self if samples is self.samples else replace(self, samples=samples)

    @cached_property
    def fields(self) -> dict[str, Field]:
        """The stored field behind each key. With ``offsets``, several keys may have the same field."""
        stored, field_of = {**self.samples.store.fields, **self.samples.own_fields}, self.samples.field_of
        return {name: stored[field_of(name)] for name in self.names if field_of(name) in stored}

    def conversion(self, name: str) -> Conversion:
        return self.conversions.get(name, Conversion())

    @cached_property
    def chosen(self) -> dict[str, FeatureSelection]:
        """The selection of each key that has an entry in ``features``."""
        store = self.samples.store
        fields = self.fields | {name: static_field(store, name) for name in self.statics}
        wanted = ((name, field, self.conversion(name).features) for name, field in fields.items())
        return {name: select(store, field, own) for name, field, own in wanted if own is not None}

    def selection(self, name: str) -> FeatureSelection:
        """The axes and labels of a key's rows."""
        store = self.samples.store
        field = static_field(store, name) if name in self.statics else self.fields[name]
        selection = self.chosen.get(name) or (
            FeatureSelection(field, ()) if content_of(field) else select_all(store, field)
        )
        return selection.in_patches(self.samples.cuts[name]) if name in self.samples.cuts else selection

    def selects_features(self, name: str) -> bool:
        """Whether ``features`` takes only some of a key's entries."""
        return name in self.chosen and any(axis.chosen for axis in self.chosen[name].axes)

    def _row_field(self, name: str) -> Field:
        is_changed = name in self.chosen or name in self.samples.cuts
        return self.selection(name).field_in_batch if is_changed else self.fields[name]

    def field_in_batch(self, name: str) -> Field:
        """The field with the shape and the type of its samples in a batch."""
        field, dtype, length = self._row_field(name), self.conversion(name).dtype, self.samples.rows_for(name)
        if dtype is None:
            dtype = BATCH_CODES if field.kind == "category" else field.dtype
        given = replace(field, name=name, dtype=dtype)
        if length is None:
            return given
        layout: LayoutName = "ragged" if field.layout == "ragged" else "dense"
        return replace(given, shape=(length, *given.shape), axes=(None, *given.axes), layout=layout)

    def form(self, name: str, image_size: tuple[int, int] | None) -> RaggedForm:
        """What the rows of a ragged key look like once they are decoded and resized."""
        field = self.fields[name]
        shape, mean_values = decoded_size(self.samples.store, field)
        if name in self.chosen:
            shape = self.chosen[name].field_in_batch.shape
        if field.kind == "image" and image_size:
            shape, mean_values = self._resized(field, shape, *image_size), image_size[0] * image_size[1] * 3
        return RaggedForm(name, shape, content_of(field), mean_values, self.samples.rows_for(name))

    def _resized(self, field: Field, shape: Shape, height: int, width: int) -> Shape:
        if field.decoding != "pixels" or len(shape) == 2:
            return height, width, *shape[2:]
        if not shape:
            return ()
        # A shape does not show whether an axis has bands or pages, so the first image is examined.
        plane = images.plane_axes(first_image(self.samples.store, field), field.variant or field.decoding)
        sizes = dict(zip(plane, (height, width)))
        return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))

    def categories(self, name: str) -> list[str]:
        """The texts of a categorical key, in the order of the codes that batches have."""
        return list(self.conversion(name).categories or self.samples.categories(name))

    @cached_property
    def new_codes(self) -> dict[str, Array]:
        """For each key whose codes ``categories`` changes, a table from stored code to new code.

        Its last entry keeps -1.
        """
        found = {}
        for name in self.fields:
            if wanted := self.conversion(name).categories:
                codes = {text: code for code, text in enumerate(wanted)}
                own = np.array([codes.get(text, -1) for text in self.samples.categories(name)], np.int64)
                if (own < 0).any():
                    self._require_listed(name, set(wanted))
                if (own != np.arange(len(own))).any():
                    found[name] = np.append(own, -1)
        return found

    def _require_listed(self, name: str, wanted: set[str]) -> None:
        if lacking := [text for text in self.samples.categories(name, only_used=True) if text not in wanted]:
            raise UsageError(
                f"The categories for {name} lack {listing(map(repr, lacking), 5)}, which rows of "
                f"{self.samples.name!r} have. Add those at the end of the list, or leave the rows out with where."
            )

    def converts(self, name: str) -> bool:
        """Whether a key's samples are computed from the rows that were read, and are not just views of them."""
        dtype = self.conversion(name).dtype
        return (
            self.selects_features(name)
            or dtype is not None
            or name in self.new_codes
            or self.samples.rows_in_sample is not None
        )

    def is_as_stored(self, name: str) -> bool:
        """Whether each sample of a key is an unchanged range of a chunk, which the kernel can copy into a batch."""
        if self.converts(name) or name in self.samples.cuts or name in self.samples.own_fields:
            return False
        return not self.samples.store.specs(self.fields[name])[0].tile

    def read(self, ids: Array, names: Sequence[str]) -> SampleRange:
        """Read these samples at once, without a pass or its threads.

        Datasets and the adapters' example batches use this.
        """
        samples = self.samples
        rows, origins = samples.row_numbers(ids), samples.origins(ids)
        content: RowsByKey = {ROW: Dense(rows), ORIGIN: Dense(origins), PLACE: Dense(np.zeros((len(ids), 2), np.int64))}
        if samples.rows_in_sample is not None:
            rows, places = samples.rows_to_read(ids)
            content[ROW_PLACES] = Dense(places)
        for field in dict.fromkeys(map(self.fields.__getitem__, names)):
            if field.name in samples.own_fields:
                content[field.name] = as_rows(samples.own_values(field.name, ids, origins))
            elif cut := samples.cuts.get(field.name):
                reader = samples.box_reader(field.name)
                flat = reader.read(rows, cut.boxes(reader, rows, origins))
                content[field.name] = Dense(flat.reshape(len(ids), *cut.field.shape))
            else:
                stored = samples.store.take(field, rows)
                content[field.name] = (
                    Dense(stored.to_dense().astype(BATCH_CODES)) if field.kind == "category" else stored
                )
        return content, 0, len(ids)


def static_values(store: Store, name: str, conversion: Conversion) -> Array:
    values = store.static(name)
    if conversion.features is not None:
        chosen = select(store, static_field(store, name), conversion.features).of(as_rows(values[None]))
        values = chosen.to_dense()[0, ...]
    return values if conversion.dtype is None else _CAST.apply(values, dtype=conversion.dtype, where=f"In {name}")


class SampleGatherer:
    """Picks samples out of one store's rows, and applies ``features``, ``categories`` and ``dtype`` to them."""

    def __init__(self, source: StoreSource, names: Sequence[str], stays_sparse: bool) -> None:
        self._source = source
        self._steps: dict[str, list[Callable[[Rows], Rows]]] = {name: [] for name in names}
        for name, steps in self._steps.items():
            dtype = source.conversion(name).dtype
            if source.selects_features(name):
                steps.append(partial(source.chosen[name].of, keeps_indices_sorted=stays_sparse))
            if name in source.new_codes:
                steps.append(partial(_converted, source.new_codes[name].take))
            if dtype is not None:
                steps.append(partial(_converted, partial(_CAST.apply, dtype=dtype, where=f"In {name}")))
        #: Whether the samples are views of what was read.
        self.gives_views = not any(map(source.converts, names))

    def __call__(self, part: SampleRange) -> RowsByKey:
        content, start, stop = part
        if self.gives_views:
            return slice_samples(part)
        samples = self._source.samples
        gathered = {name: content[name][start:stop] for name in content.keys() & _ABOUT_SAMPLES}
        places = content[ROW_PLACES].to_dense()[start:stop] if samples.rows_in_sample else None
        for name, steps in self._steps.items():
            if (rows := content.get(samples.field_of(name))) is None:
                continue  # the reader of a mix has put this field straight into the batches
            rows = rows[start:stop] if places is None else samples.rows_by_sample(name, rows, places)
            for step in steps:
                rows = step(rows)
            gathered[name] = _grouped_into_samples(rows, length) if (length := samples.rows_for(name)) else rows
        return gathered


def slice_samples(part: SampleRange) -> RowsByKey:
    content, start, stop = part
    return {name: rows[start:stop] for name, rows in content.items()}


def _converted(convert: Callable[[Array], Array], rows: Rows) -> Rows:
    return rows.converted(convert)


def _grouped_into_samples(rows: Rows, length: int) -> Rows:
    """Group each ``length`` consecutive rows into one sample. Ragged rows become an object array of ``Ragged``."""
    if isinstance(rows, Ragged):
        return Text(object_array([rows[start:stop] for start, stop in spans(0, len(rows), length)]))
    values = rows.to_dense()
    return as_rows(values.reshape(-1, length, *values.shape[1:]))
