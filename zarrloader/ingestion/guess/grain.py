"""Whether each group holds one sample or a batch of them, where no option says so."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto

from zarrloader.arrays import Shape, common_shape
from zarrloader.ingestion.guess.axes import NEARLY
from zarrloader.ingestion.guess.candidates import Candidates
from zarrloader.ingestion.guess.words import (
    is_surely_a_label,
    names_a_target,
    names_batches,
    names_edges,
    names_pictures,
    names_samples,
)
from zarrloader.ingestion.plan.reading import LABEL, SPLIT

#: An axis no longer than this holds a picture's colours.
_MOST_CHANNELS = 4
#: An array with more axes than a volume is as likely a batch of pictures.
_VOLUME_AXES = 3
#: With two shapes, one of them may just be a batch that was saved wrongly.
_LEAST_SHAPES = 3


class Holds(Enum):
    ONE_SAMPLE = auto()
    A_BATCH = auto()
    EITHER = auto()


def has_scalar_label(found: Candidates) -> bool:
    """Whether several files each have an array, and one label for all of it."""
    main, *others = found.names
    labels = [name for name in others if is_surely_a_label(name)]
    if len(found.cohort_of_group) < 2 or not labels:
        return False
    shapes = [each.selected.shape for c in found.cohorts for name, each in c.candidates.items() if name in labels]
    arrays = [cohort.candidates[main].selected.shape for cohort in found.cohorts]
    single_rows = all(shape[:1] == (1,) for shape in arrays)  # then the default reading is the same
    could_be_batches = len(set(arrays)) > 1 and len({shape[1:] for shape in arrays}) == 1
    return all(math.prod(shape) == 1 for shape in shapes) and not could_be_batches and not single_rows


def has_whole_files(found: Candidates) -> bool:
    """Whether a field is an image, a sound or the like, of which a group has just one."""
    arrays = (each.variable.data for each in found.cohorts[0].candidates.values())
    return any(data.elements and not data.shape for data in arrays)


def cannot_be_batches(found: Candidates) -> bool:
    """Whether the main arrays differ along several axes, as pictures do, and nothing has an entry for each row."""
    main, *others = found.names
    variables = [cohort.candidates[main].variable for cohort in found.cohorts]
    shapes = {cohort.candidates[main].selected.shape for cohort in found.cohorts}
    is_plain = all(each.axis is None and not each.cell_axes for each in variables)
    if not is_plain or len(set(map(len, shapes))) > 1 or len(shapes) < _LEAST_SHAPES:
        return False
    if common_shape(shapes).count(None) < 2:
        return False
    first = found.cohorts[0].candidates
    arrays = [first[name].selected.shape for name in others if name in first]
    return not any(_has_a_row_for_each(first[main].selected.shape, each) for each in arrays if math.prod(each) > 1)


def has_graphs(found: Candidates) -> bool:
    """Whether each group has edges of its own, which joining the groups' nodes would lose."""
    edges = [name for name in found.names if names_edges(name)]
    shapes = [{c.candidates[name].selected.shape for c in found.cohorts if name in c.candidates} for name in edges]
    return any(len(own) > 1 for own in shapes)


def has_time_steps(found: Candidates) -> bool:
    """Whether every group is a grid at one time."""
    return all(cohort.candidates[found.names[0]].variable.is_time_step for cohort in found.cohorts)


def has_picture_and_mask(found: Candidates) -> bool:
    """Whether several files each have an ``image``, in the singular, and a mask of its height and width."""
    if len(found.cohort_of_group) < 2 or names_batches(found.cohorts[0].example.source.name.rpartition("/")[2]):
        return False
    pictures = [name for name in found.names if names_pictures(name) and not names_a_target(name)]
    pictures = [name for name in pictures if not name.lower().endswith("s")]
    masks = [name for name in found.names if names_a_target(name)]

    def planes(names: list[str]) -> set[Shape]:
        shapes = (c.candidates[name].selected.shape for c in found.cohorts for name in names if name in c.candidates)
        return {_without_colours(shape) for shape in shapes if math.prod(shape) > 1}

    return len(planes(pictures)) == 1 and planes(pictures) == planes(masks) and len(planes(pictures).pop()) == 2


def _without_colours(shape: Shape) -> Shape:
    if len(shape) != _VOLUME_AXES or min(shape[0], shape[-1]) > _MOST_CHANNELS:
        return shape
    return shape[:-1] if shape[-1] <= _MOST_CHANNELS else shape[1:]


def what_pairs_hold(found: Candidates, placeholders: Sequence[str], patterns: Mapping[str, str]) -> Holds:
    """For groups that patterns have made. Shapes are asked first, then names."""
    main, *others = found.names
    mains = {cohort.candidates[main].selected.shape for cohort in found.cohorts}
    numbered = [name for name in placeholders if name not in (SPLIT, LABEL)]
    if len(mains) > 1:
        names_each = LABEL in placeholders or any(map(names_samples, numbered))
        are_sequences = all(len(shape) == 1 for shape in mains) and not others and names_each and numbered
        return Holds.ONE_SAMPLE if are_sequences else Holds.A_BATCH
    shape, first = mains.pop(), found.cohorts[0].candidates
    companions = [first[name].selected.shape for name in others if name in first and name in patterns]
    arrays = [other for other in companions if math.prod(other) > 1]
    if any(_has_a_row_for_each(shape, other) for other in arrays) or shape[:1] == (1,):
        return Holds.A_BATCH
    text = " ".join(patterns.values())
    if (
        names_batches(text)
        or (arrays and not numbered and LABEL not in placeholders)
        or len(found.cohort_of_group) == 1
    ):
        return Holds.A_BATCH
    if any(_is_unrelated(shape, other) for other in arrays):
        return Holds.ONE_SAMPLE  # such as a picture and its few coordinates
    if len(arrays) < len(companions):
        return Holds.ONE_SAMPLE  # an array and its label
    if not numbered:
        return Holds.A_BATCH
    if LABEL in placeholders or any(map(names_samples, numbered)):
        return Holds.ONE_SAMPLE
    if not arrays:
        return Holds.A_BATCH
    coloured = _without_colours(shape) != shape
    pictures = names_pictures(text) and len(shape) <= _VOLUME_AXES
    return Holds.ONE_SAMPLE if coloured or pictures or len(shape) == 1 else Holds.EITHER


def _is_unrelated(main: Shape, other: Shape) -> bool:
    """Labels that are nearly as many as the rows are related, but wrong."""
    nearly_as_many = len(main) > 1 and NEARLY * main[0] <= other[0] <= main[0] / NEARLY
    return not set(main) & set(other) and not nearly_as_many


def _has_a_row_for_each(main: Shape, other: Shape) -> bool:
    """Labels have; a mask, which shares a picture's height and its width, has not."""
    long_main = [length for length in main if length > 1]
    long_other = [length for length in other if length > 1]
    if len(long_other) == 1:
        return len(long_main) > 1 and long_other[0] in (main[0], main[-1])
    return other[:1] == main[:1] and other[1] not in main[1:]
