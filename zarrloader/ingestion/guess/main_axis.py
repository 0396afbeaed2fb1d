"""The main field's sample axis, which says how many rows each group has."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from zarrloader.errors import SourceError, UsageError
from zarrloader.ingestion.guess.axes import choose_axis, fitting_axes
from zarrloader.ingestion.guess.candidates import Candidates, Cohort
from zarrloader.ingestion.guess.words import describes_features, looks_like_label
from zarrloader.ingestion.plan.reading import Choice
from zarrloader.ingestion.plan.selection import Selected
from zarrloader.ingestion.recipe import MAIN, Axis
from zarrloader.ingestion.request import IngestRequest
from zarrloader.store.transaction import Mode
from zarrloader.text import format_shape, listing, suggest


class OneSampleEach(Enum):
    """What suggests that each file is one sample."""

    CLASS_FOLDERS = auto()
    LABEL_TABLE = auto()
    SCALAR_LABEL = auto()
    #: The shapes of a group's arrays, such as a picture's and its mask's.
    PAIRS = auto()
    #: A grid beside a single time.
    TIME_STEP = auto()
    #: No axis could run over samples of one shape.
    SIZES = auto()


@dataclass(frozen=True, eq=False)
class SizedCohort:
    cohort: Cohort
    main: Choice

    @property
    def rows(self) -> int:
        shape = self.main.example.shape
        if self.main.axis is None:
            return 1
        return shape[self.main.axis] if any(shape) else 0


@dataclass(frozen=True)
class MainAxes:
    sized: list[SizedCohort]
    #: What an append must repeat to read its files the same way.
    recorded: Mapping[str, Axis]
    notices: tuple[str, ...]


def guess_main_axes(found: Candidates, request: IngestRequest, one_each: OneSampleEach | None) -> MainAxes:
    given, cohorts, main = request.recipe.axes, found.cohorts, found.names[0]
    if unknown := sorted(given.keys() - {MAIN, *found.names}):
        raise UsageError(f"--sample-axis names no field {unknown[0]!r}. {suggest(unknown[0], found.names)}")
    declared = [variable for cohort in cohorts if (variable := cohort.candidates[main].variable).axis is not None]
    # A time dimension does not say that a file in a class folder is more than one sample.
    only_a_default = all(variable.dimensions for variable in declared) and one_each is not OneSampleEach.PAIRS
    format_has_a_say = bool(declared)

    notices: list[str] = []
    if MAIN in given or main in given:
        axes = dict.fromkeys(cohorts, given.get(MAIN, given.get(main)))
    elif one_each and (only_a_default or not declared) and _is_one_sample_each(cohorts, main, one_each, request):
        axes, format_has_a_say = dict.fromkeys(cohorts, None), False
        if one_each is not OneSampleEach.PAIRS:
            notices.append("Each file is taken as one sample. If it holds many, pass --sample-axis 0.")
    else:
        axes, notices = _guess_from_shapes(cohorts, main, request)

    appending = request.mode is Mode.APPEND
    sized = [SizedCohort(cohort, choose_axis(main, cohort, axes[cohort], cohorts, appending)) for cohort in cohorts]
    used = {each.main.axis for each in sized}
    recorded = {**given, MAIN: used.pop()} if len(used) == 1 and not format_has_a_say else given
    return MainAxes(sized, recorded, tuple(notices))


def _companions(cohort: Cohort, main: str, request: IngestRequest) -> list[Selected]:
    """The other variables whose axes are still open, so that their shapes are evidence."""
    settled = {main, *request.recipe.axes}
    return [candidate.selected for name, candidate in cohort.candidates.items() if name not in settled]


def _is_one_sample_each(cohorts: list[Cohort], main: str, one_each: OneSampleEach, request: IngestRequest) -> bool:
    if one_each in (OneSampleEach.PAIRS, OneSampleEach.TIME_STEP, OneSampleEach.SIZES):
        return True
    if any(cohort.candidates[main].variable.data.elements for cohort in cohorts):  # a list of samples
        return False
    are_sequences = all(len(cohort.candidates[main].selected.shape) == 1 for cohort in cohorts)
    if are_sequences and one_each is OneSampleEach.CLASS_FOLDERS and len(cohorts[0].candidates) == 1:
        return True
    evidence = _evidence_of_batches(cohorts, main, _companions(cohorts[0], main, request))
    if evidence and one_each is OneSampleEach.CLASS_FOLDERS:
        as_samples = f"  one sample in each file:\n    {request.command('--sample-axis', 'none')}"
        raise SourceError(
            f"Files in class folders are usually one sample each, but these look like batches: {evidence}.\n"
            f"  many samples in each file:\n    {request.command('--sample-axis', '0')}\n{as_samples}"
        )
    return evidence is None


def _evidence_of_batches(cohorts: list[Cohort], main: str, companions: Sequence[Selected]) -> str | None:
    """Why files that would each be one sample look like batches instead, if they do."""
    file, first = cohorts[0].example.source.name, cohorts[0].candidates[main].selected
    for cohort in cohorts:
        shape = cohort.candidates[main].selected.shape
        if len(shape) == len(first.shape) and shape != first.shape and shape[1:] == first.shape[1:]:
            return f"{file} is {format_shape(first.shape)} and {cohort.example.source.name} is {format_shape(shape)}"
    for other in companions:
        if _shares_a_count(first, other):
            return f"in {file}, {first.describe()} and {other.describe()} share a count"
    return None


def _shares_a_count(main: Selected, other: Selected) -> bool:
    lengths = [length for length in other.shape if length > 1]
    if not lengths or lengths[0] not in main.shape or main.shape[0] <= 1 or other.shape[0] not in (1, lengths[0]):
        return False
    is_label_vector = len(lengths) == 1 and looks_like_label(other.variable.name)
    return main.shape[0] == other.shape[0] or is_label_vector


def _guess_from_shapes(
    cohorts: list[Cohort], main: str, request: IngestRequest
) -> tuple[dict[Cohort, Axis], list[str]]:
    """One guess for all MATLAB files and one for all others, where the format itself does not say."""
    axes: dict[Cohort, Axis] = {}
    guesses: dict[bool, int] = {}
    notices = []
    # The largest file decides, since a short one's lengths agree by accident more easily.
    for cohort in sorted(cohorts, key=lambda cohort: -math.prod(cohort.candidates[main].selected.shape)):
        selected, matlab = cohort.candidates[main].selected, cohort.example.contents.matlab
        if not selected.shape:
            axes[cohort] = None
        elif selected.variable.axis is not None:
            axes[cohort] = selected.variable.axis
        elif matlab in guesses:
            axes[cohort] = guesses[matlab]
        else:
            axes[cohort] = guesses[matlab] = axis = _agreed_axis(cohort, main, request)
            # MATLAB users often keep samples along the last axis, so there even 0 is worth saying.
            if axis != 0 or (matlab and len(selected.shape) > 2):
                notices.append(
                    f"Samples are taken along axis {axis} of {selected.describe()}. Choose another with --sample-axis."
                )
    return axes, notices


def _agreed_axis(cohort: Cohort, main: str, request: IngestRequest) -> int:
    """0, or the only axis on which the variables agree."""
    selected = cohort.candidates[main].selected
    axes = [axis for axis in selected.possible_axes if selected.shape[axis] > 1]
    if selected.variable.cell_axes and len(axes) == 1:
        return axes[0]

    companions = _companions(cohort, main, request)
    if request.recipe.fields:
        needed = max(1, len(companions))  # every field that was asked for must fit
    else:
        needed = 1
        companions = [other for other in companions if not describes_features(other.variable.name)]
    support = {axis: [other for other in companions if fitting_axes(other, selected.shape[axis])] for axis in axes}
    agreed = {axis: others for axis, others in support.items() if len(others) >= needed}

    if len(agreed) > 1 and cohort.example.contents.matlab:
        agreed = _narrowed_for_matlab(selected, agreed)
    elif 0 in agreed:
        return 0
    if len(agreed) > 1:
        raise _several_readings(cohort, selected, agreed, request)
    return next(iter(agreed or selected.possible_axes), 0)


def _narrowed_for_matlab(main: Selected, agreed: dict[int, list[Selected]]) -> dict[int, list[Selected]]:
    with_labels = {
        axis: others for axis, others in agreed.items() if any(looks_like_label(each.variable.name) for each in others)
    }
    agreed = with_labels or agreed
    # Rows that line up in every variable are MATLAB's usual table; anything else may be either way.
    lined_up = all(other.shape[0] == main.shape[0] for others in agreed.values() for other in others)
    # Pictures beside their masks line up in height and width, and are still counted by the last axis.
    stacked = any(
        len(main.shape) > len(other.shape) > 2
        and (*other.shape[:2], other.shape[-1]) == (*main.shape[:2], main.shape[-1])
        for others in agreed.values()
        for other in others
    )
    return {0: agreed[0]} if 0 in agreed and lined_up and not stacked else agreed


def _several_readings(
    cohort: Cohort, main: Selected, agreed: dict[int, list[Selected]], request: IngestRequest
) -> SourceError:
    lines = [f"{cohort.example.source.url}: {main.describe()} can be read in more than one way."]
    for axis, others in agreed.items():
        lines.append(f"  {main.shape[axis]:,} samples, with {listing((other.variable.name for other in others), 4)}:")
        lines.append(f"    {request.command('--sample-axis', str(axis))}")
    return SourceError("\n".join(lines))
