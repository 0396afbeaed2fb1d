"""Lines up the columns of each source's matrix by their feature names, such as genes.

Files that have the same names in another order are reordered. Files with different names need ``--features common`` or
``--features all``. ``variables`` makes one ``FeatureAligner`` for each 2-D field.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zarrloader.errors import SourceError
from zarrloader.ingestion.plan.plan import PlannedField
from zarrloader.ingestion.plan.segments import FieldExtract, RowSegment
from zarrloader.ingestion.recipe import Recipe
from zarrloader.sources.protocol import Variable
from zarrloader.sources.views import ABSENT, WithAbsentColumns
from zarrloader.store.store import Store
from zarrloader.text import listing, plural

Names = tuple[str, ...]
_COMMON, _ALL = "common", "all"


class FeaturesDiffer(SourceError):
    """The files have different features. ``choices`` describes each value of ``--features`` that would work."""

    def __init__(self, problem: str, choices: dict[str, str]) -> None:
        super().__init__(problem)
        self.choices = choices


class _FeatureList(NamedTuple):
    """A list of feature names that some sources share, and the URL of the first such source."""

    names: Names
    url: str


class AlignedField(NamedTuple):
    planned: PlannedField
    segments: Sequence[RowSegment]
    notices: list[str]


def has_feature_names(variable: Variable, axis: int | None) -> bool:
    return variable.features is not None and axis is not None and variable.axis in (None, axis)


class FeatureAligner:
    """Aligns one 2-D field. Call ``add_source`` with each source's values in turn, and then ``align`` once."""

    def __init__(self, field: str, recipe: Recipe, base: Store | None) -> None:
        self._field, self._mode = field, recipe.features
        self._asked_type = recipe.dtypes.get(field)
        self._stored = base.fields.get(field) if base is not None else None
        names = base.features(field) if base is not None and self._stored else None
        #: The store's feature names, which an append cannot change.
        self._fixed = None if base is None or names is None else _FeatureList(tuple(names), base.storage.url)
        self._lists: dict[Names, _FeatureList] = {}
        # The same lists by ``id``, because files share one tuple, and hashing 33,000 names for each file is slow. The
        # tuple is kept as well, or Python could reuse its id.
        self._known: dict[int, tuple[Names, _FeatureList]] = {}
        #: The feature list of each segment that has the field, or None for a segment without names.
        self._list_of_segment: list[_FeatureList | None] = []
        #: The URL of the first source that has no feature names.
        self._unnamed: str | None = None

    def add_source(self, extract: FieldExtract, variable: Variable, url: str, segments: int) -> None:
        """Note the feature names of the next ``segments`` segments, which share this extract.

        The first is from ``url``.
        """
        names = variable.features
        if names is None or not has_feature_names(variable, extract.axis):
            self._unnamed = self._unnamed or url
            self._list_of_segment += [None] * segments
            return
        if extract.pick:
            names = tuple(names[column] for column in np.arange(len(names))[extract.pick[0]].tolist())
        if id(names) not in self._known:
            self._known[id(names)] = names, self._lists.setdefault(names, _FeatureList(names, url))
        self._list_of_segment += [self._known[id(names)][1]] * segments

    def align(self, planned: PlannedField, segments: Sequence[RowSegment]) -> AlignedField:
        """Return the field with its final features, and the segments with their columns rearranged to match."""
        if not self._lists and not self._fixed:
            return AlignedField(planned, segments, [])
        wanted, notices = self._choose_names()
        if self._unnamed:
            notices.append(f"{self._unnamed} has no feature names, so its columns are taken in order.")
        planned = planned.with_spec(features=wanted, shape=(len(wanted),) if self._lists else planned.spec.shape)
        columns = {
            id(listed): _columns(listed.names, wanted) for listed in self._lists.values() if listed.names != wanted
        }
        if not columns:
            return AlignedField(planned, segments, notices)

        aligned, shown = [], iter(self._list_of_segment)
        for segment in segments:
            if self._field in segment.extracts and (order := columns.get(id(next(shown)))):
                extract = self._rearranged(segment.extracts[self._field], order)
                segment = segment._replace(extracts={**segment.extracts, self._field: extract})
            aligned.append(segment)
        arrays = (segment.extracts[self._field].data for segment in aligned if self._field in segment.extracts)
        widened = [data for data in arrays if isinstance(data, WithAbsentColumns)]
        if widened:
            planned = planned.with_spec(dtype=np.result_type(planned.spec.dtype, *{data.dtype for data in widened}))
            fills = sorted({"NaN" if data.with_nan else "zeros" for data in widened})
            in_all = set(wanted).intersection(*self._lists)
            lacking = [name for name in wanted if name not in in_all]
            notices.append(
                f"Files lack {len(lacking):,} of the {plural(len(wanted), 'feature')} of {self._field}: "
                f"{listing(lacking, 4)}. Where a file lacks one, its rows get {' or '.join(fills)}."
            )
            if "NaN" in fills and self._stored is None:
                notices[-1] += f" For counts, --dtype {self._field}=int32 gives zeros."
        return AlignedField(planned, aligned, notices)

    def _choose_names(self) -> tuple[Names, list[str]]:
        """Return the features to store, and notices.

        Raise ``FeaturesDiffer`` if that takes a choice that was not made.
        """
        lists = [*([self._fixed] if self._fixed else []), *self._lists.values()]
        first, *others = lists
        differing = [listed for listed in others if listed.names != first.names]
        if not differing:
            return first.names, []
        repeated = {name for listed in lists for name, count in Counter(listed.names).items() if count > 1}
        in_all = set(first.names).intersection(*(listed.names for listed in differing)) - repeated
        common = tuple(name for name in first.names if name in in_all)
        every = tuple(dict.fromkeys(name for listed in lists for name in listed.names))
        if len(common) == len(every):
            return first.names, []

        choices: dict[str, Names] = {}
        if common and not self._unnamed and (common == first.names or not self._fixed):
            choices[_COMMON] = common
        if not repeated and not self._unnamed and (common or not self._fixed):
            choices[_ALL] = first.names if self._fixed else every
        if self._mode is None or self._mode not in choices:
            raise self._refusal(first, differing, repeated, choices)
        wanted = choices[self._mode]
        kept = set(wanted)
        if not (left_out := [name for name in every if name not in kept]):
            return wanted, []
        why = "the repository lacks" if self._fixed else "some files lack or repeat"
        return wanted, [
            f"{self._field} keeps {plural(len(wanted), 'feature')}, and leaves out {len(left_out):,} that {why}: "
            f"{listing(left_out, 4)}."
        ]

    def _refusal(
        self, first: _FeatureList, differing: list[_FeatureList], repeated: set[str], choices: dict[str, Names]
    ) -> FeaturesDiffer:
        other = max(differing, key=lambda listed: len(set(listed.names) ^ set(first.names)))
        odd = sorted(set(first.names) ^ set(other.names))
        causes = [f"only one of them has {listing(odd, 4)}" if odd else "their order differs"]
        if repeated:
            causes.append(f"some names repeat, such as {min(repeated)}")
        if self._unnamed:
            causes.append(f"{self._unnamed} has no names")
        problem = (
            f"The features of {self._field} in {first.url} and {other.url} cannot be matched by name: "
            f"{', and '.join(causes)}."
        )
        if not choices:
            problem += " Give the files the same unique feature names, or ingest them apart."
        meanings = {_COMMON: "that every file has", _ALL: "with zeros (sparse) or NaN where a file lacks one"}
        whose = "the repository's" if self._fixed else "the"
        counted = {mode: f"{whose} {plural(len(names), 'feature')} {meanings[mode]}" for mode, names in choices.items()}
        return FeaturesDiffer(problem, counted)

    def _rearranged(self, extract: FieldExtract, order: list[int]) -> FieldExtract:
        assert extract.axis is not None
        if extract.pick:
            picked = np.arange(extract.data.shape[1 - extract.axis])[extract.pick[0]].tolist()
            order = [ABSENT if column == ABSENT else picked[column] for column in order]
        if ABSENT not in order:
            return extract._replace(pick=(order,))
        with_nan = extract.data.nonzeros is None and self._holds_nan()
        return extract._replace(data=WithAbsentColumns(extract.data, extract.axis, order, with_nan), axis=0, pick=())

    def _holds_nan(self) -> bool:
        """Whether a dense file gets NaN for the features that it lacks. A field of integers gets zeros instead."""
        if self._asked_type is not None:
            return np.dtype(self._asked_type).kind in "fc"
        if self._stored is None or self._stored.dtype.kind in "fc":
            return True
        if self._stored.layout == "sparse":
            return False
        raise SourceError(
            f"The new files lack some features of {self._field}, which is stored as {self._stored.dtype} and so "
            f"cannot hold NaN. For zeros, add --dtype {self._field}={self._stored.dtype}; or use --overwrite."
        )


def _columns(names: Names, wanted: Names) -> list[int]:
    """Return the position of each wanted name among ``names``, or ``ABSENT``."""
    places = {name: column for column, name in enumerate(names)}
    return [places.get(name, ABSENT) for name in wanted]
