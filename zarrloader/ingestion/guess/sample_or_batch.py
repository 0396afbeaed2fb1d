"""The rules that decide whether a file is one sample, or a batch of samples along some axis.

``completion`` applies ``SAMPLE_OR_BATCH`` when no ``--sample-axis`` was given. If patterns have paired files or
variables, the question is about each such group, and not about each file.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from zarrloader.arrays import Shape, common_shape
from zarrloader.ingestion.guess import words
from zarrloader.ingestion.guess.axes import is_nearly
from zarrloader.ingestion.guess.candidates import FieldCandidates
from zarrloader.ingestion.guess.rules import LIKELY, SURE, UNSURE, GuessRule, always
from zarrloader.ingestion.patterns import LABEL, SPLIT
from zarrloader.sources import nifti, whole_files
from zarrloader.sources.protocol import Variable

SAMPLE, BATCH = "one sample", "a batch of samples"
#: An axis no longer than this holds a picture's colours.
_MOST_CHANNELS = 4
#: An array with more axes than a volume has is as likely to be a batch of pictures.
_VOLUME_AXES = 3
#: It takes this many distinct shapes to show that samples vary. Of only two, one may be a batch that was saved wrongly.
_LEAST_SHAPES = 3


@dataclass(frozen=True)
class ArrayFacts:
    """What the rules know about the groups."""

    found: FieldCandidates
    #: Whether the files lie in class folders.
    in_class_folders: bool = False
    #: Whether a label table has one line for each file.
    named_by_table: bool = False
    #: The fields' patterns, if the groups were made by patterns.
    patterns: Mapping[str, str] = field(default_factory=dict)
    #: The names of the placeholders and folder levels in which such groups differ.
    placeholders: Collection[str] = ()
    #: The fields whose axes the user gave. Their shapes say nothing about the main field.
    settled: Collection[str] = ()

    @cached_property
    def mains(self) -> list[Variable]:
        """The main variable of each cohort."""
        return [cohort.candidates[self.found.names[0]].variable for cohort in self.found.cohorts]

    @cached_property
    def shapes(self) -> set[Shape]:
        """The distinct shapes of the main variable."""
        return self.shapes_of(self.found.names[0])

    @property
    def shape(self) -> tuple[int, ...]:
        """The main variable's shape in the first cohort."""
        return self.mains[0].data.shape

    def shapes_of(self, *names: str) -> set[Shape]:
        candidates = (cohort.candidates.get(name) for cohort in self.found.cohorts for name in names)
        return {candidate.selected.shape for candidate in candidates if candidate}

    @cached_property
    def others(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the first cohort's other variables."""
        first = self.found.cohorts[0].candidates
        return {name: each.selected.shape for name, each in first.items() if name != self.found.names[0]}

    @cached_property
    def partners(self) -> list[tuple[int, ...]]:
        """The shapes of the other fields that patterns name, apart from single values."""
        return [shape for name, shape in self.others.items() if name in self.patterns and math.prod(shape) > 1]

    @property
    def counters(self) -> list[str]:
        """The placeholders that are neither splits nor classes, and so only tell the groups apart."""
        return [name for name in self.placeholders if name not in (SPLIT, LABEL)]

    @property
    def has_a_label_for_each_file(self) -> bool:
        return self.in_class_folders or self.named_by_table or _has_scalar_label(self)


def _are_tables(a: ArrayFacts) -> bool:
    return all(cohort.example.contents.table for cohort in a.found.cohorts)


def _format_fixes_the_axis(a: ArrayFacts) -> bool:
    return any(main.axis is not None and not main.dimensions for main in a.mains)


def _have_a_time_axis(a: ArrayFacts) -> bool:
    """A time axis does not count if each file has one label, because such a file is one recording."""
    return any(main.axis is not None for main in a.mains) and not a.has_a_label_for_each_file


def _are_pictures_or_sounds(a: ArrayFacts) -> bool:
    first = a.found.cohorts[0]
    is_whole = any(each.variable.data.elements and not each.selected.shape for each in first.candidates.values())
    return is_whole and (bool(a.patterns) or first.example.contents.format in whole_files.FORMATS)


def _are_volumes(a: ArrayFacts) -> bool:
    return all(cohort.example.contents.format == nifti.NIFTI for cohort in a.found.cohorts)


def _differ_on_several_axes(a: ArrayFacts) -> bool:
    if len(a.shapes) < _LEAST_SHAPES or len(set(map(len, a.shapes))) > 1 or common_shape(a.shapes).count(None) < 2:
        return False
    has_rows = any(_has_a_row_for_each(a.shape, shape) for shape in a.others.values() if math.prod(shape) > 1)
    return not has_rows and all(main.axis is None and not main.cell_axes for main in a.mains)


def _are_graphs(a: ArrayFacts) -> bool:
    return any(len(a.shapes_of(name)) > 1 for name in a.found.names if words.names_edges(name))


def _are_picture_and_mask(a: ArrayFacts) -> bool:
    """Whether several files each have an ``image``, in the singular, and a mask of its height and width."""
    file = a.found.cohorts[0].example.source.name.rpartition("/")[2]
    if a.patterns or len(a.found.cohort_of_group) < 2 or words.names_batches(file):
        return False
    masks = list(filter(words.names_a_target, a.found.names))
    pictures = [name for name in a.found.names if words.names_pictures(name) and name[-1] not in "sS"]
    picture_planes, mask_planes = (
        {_without_colours(shape) for shape in a.shapes_of(*names) if math.prod(shape) > 1}
        for names in (set(pictures) - set(masks), masks)
    )
    return picture_planes == mask_planes and [len(plane) for plane in mask_planes] == [2]


def _has_scalar_label(a: ArrayFacts) -> bool:
    labels = a.shapes_of(*filter(words.is_surely_a_label, a.found.names[1:]))
    single_rows = all(shape[:1] == (1,) for shape in a.shapes)  # then both readings are the same
    if a.patterns or len(a.found.cohort_of_group) < 2 or single_rows:
        return False
    could_be_batches = len(a.shapes) > 1 and len({shape[1:] for shape in a.shapes}) == 1
    return set(map(math.prod, labels)) == {1} and not could_be_batches


def _are_named_as_samples(a: ArrayFacts) -> bool:
    return bool(a.counters) and (LABEL in a.placeholders or any(map(words.names_samples, a.counters)))


def _are_sequences(a: ArrayFacts) -> bool:
    """Whether each group is one vector that has a class, or that has an id and its own length."""
    is_named = a.in_class_folders or (len(a.shapes) > 1 and _are_named_as_samples(a))
    is_list = any(main.data.elements for main in a.mains)
    return is_named and not is_list and not a.others and set(map(len, a.shapes)) == {1}


def _look_like_batches(a: ArrayFacts) -> bool:
    """Whether the main arrays differ only in their first length, or another variable has an entry for each row."""
    if any(shape != a.shape and len(shape) == len(a.shape) and shape[1:] == a.shape[1:] for shape in a.shapes):
        return True
    return any(_shares_a_count(a.shape, name, shape) for name, shape in a.others.items() if name not in a.settled)


def _shares_a_count(main: tuple[int, ...], name: str, other: tuple[int, ...]) -> bool:
    lengths = [length for length in other if length > 1]
    if not lengths or lengths[0] not in main or main[0] <= 1 or other[0] not in (1, lengths[0]):
        return False
    return main[0] == other[0] or (len(lengths) == 1 and words.looks_like_label(name))


def _has_a_row_for_each(main: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether ``other`` has an entry for each row of ``main``, as labels do.

    A mask of a picture's size does not count.
    """
    long_main, long_other = ([length for length in shape if length > 1] for shape in (main, other))
    if len(long_other) == 1:
        return len(long_main) > 1 and long_other[0] in (main[0], main[-1])
    return other[:1] == main[:1] and other[1] not in main[1:]


def _have_rows(a: ArrayFacts) -> bool:
    return a.shape[:1] == (1,) or any(_has_a_row_for_each(a.shape, shape) for shape in a.partners)


def _are_few_whole_arrays(a: ArrayFacts) -> bool:
    return len(a.found.cohort_of_group) == 1 or (bool(a.partners) and set(a.placeholders) <= {SPLIT})


def _has_an_unrelated_partner(a: ArrayFacts) -> bool:
    """Whether a paired array has no length in common with the main one, as a picture's few coordinates have not.

    An array that is nearly as long as the main one does not count. It is more likely a faulty list of labels.
    """
    unlike = [shape for shape in a.partners if set(shape).isdisjoint(a.shape)]
    return any(len(a.shape) < 2 or not is_nearly(shape[0], a.shape[0]) for shape in unlike)


def _has_a_scalar_partner(a: ArrayFacts) -> bool:
    return len(a.partners) < len(a.others.keys() & a.patterns)


def _look_like_pictures_or_signals(a: ArrayFacts) -> bool:
    named = words.names_pictures(" ".join(a.patterns.values())) and len(a.shape) <= _VOLUME_AXES
    return named or _without_colours(a.shape) != a.shape or len(a.shape) == 1


def _without_colours(shape: Shape) -> Shape:
    if len(shape) != _VOLUME_AXES or min(shape[0] or 0, shape[-1] or 0) > _MOST_CHANNELS:
        return shape
    return shape[:-1] if (shape[-1] or 0) <= _MOST_CHANNELS else shape[1:]


SAMPLE_OR_BATCH: tuple[GuessRule[ArrayFacts], ...] = (
    GuessRule(_are_tables, BATCH, SURE, "tables have rows"),
    GuessRule(_format_fixes_the_axis, BATCH, SURE, "the format says which axis runs over the samples"),
    GuessRule(_are_pictures_or_sounds, SAMPLE, SURE, "a picture or a sound is taken whole"),
    GuessRule(_are_volumes, SAMPLE, SURE, "a NIfTI file is one scan"),
    GuessRule(_differ_on_several_axes, SAMPLE, SURE, "the arrays cannot be stacked"),
    GuessRule(_are_graphs, SAMPLE, SURE, "each has edges of its own, which joining the nodes would lose"),
    GuessRule(lambda a: all(main.is_time_step for main in a.mains), SAMPLE, LIKELY, "each is a grid at one time"),
    GuessRule(_have_a_time_axis, BATCH, SURE, "the arrays run along a time or an unlimited dimension"),
    GuessRule(_are_picture_and_mask, SAMPLE, LIKELY, "each has a picture and a mask of its size"),
    GuessRule(_are_sequences, SAMPLE, LIKELY, "each is one sequence with a class or a name"),
    GuessRule(lambda a: not a.patterns and a.mains[0].data.elements, BATCH, SURE, "each holds a list of samples"),
    GuessRule(
        lambda a: a.in_class_folders and _look_like_batches(a),
        BATCH,
        UNSURE,
        "they differ only in length, or another variable has an entry for each row",
    ),
    GuessRule(
        lambda a: a.has_a_label_for_each_file and not _look_like_batches(a), SAMPLE, LIKELY, "each has one label"
    ),
    GuessRule(lambda a: not a.patterns, BATCH, LIKELY, "nothing gives a whole file one label"),
    # The rest are for groups that patterns have made. Shapes are asked first, and then names.
    GuessRule(lambda a: len(a.shapes) > 1, BATCH, LIKELY, "the arrays differ in length"),
    GuessRule(_have_rows, BATCH, LIKELY, "another variable has an entry for each row"),
    GuessRule(lambda a: words.names_batches(" ".join(a.patterns.values())), BATCH, LIKELY, "they are named as parts"),
    GuessRule(_are_few_whole_arrays, BATCH, LIKELY, "there is only one, or one for each split"),
    GuessRule(_has_an_unrelated_partner, SAMPLE, LIKELY, "the fields' shapes have no length in common"),
    GuessRule(_has_a_scalar_partner, SAMPLE, LIKELY, "each has one value of another field"),
    GuessRule(_are_named_as_samples, SAMPLE, LIKELY, "each has a class or an id, and a number"),
    GuessRule(lambda a: not a.counters or not a.partners, BATCH, LIKELY, "nothing speaks for single samples"),
    GuessRule(_look_like_pictures_or_signals, SAMPLE, LIKELY, "they are shaped or named like pictures or signals"),
    GuessRule(always, BATCH, UNSURE, "the shapes fit both readings"),
)
