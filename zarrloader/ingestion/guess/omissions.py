"""Checks that a guess does not leave out something that matters. ``guesser`` stops the ingest if it does.

A guess may not leave out the labels, a variable that is numbered like one that it takes, or most of the bytes.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zarrloader.ingestion.guess.proposal import Omission
from zarrloader.ingestion.guess.words import describes_features, is_surely_a_label, looks_like_label
from zarrloader.ingestion.patterns import LABEL, escape, outline
from zarrloader.ingestion.plan.interpretation import CohortChoices, Interpretation
from zarrloader.sources.protocol import Variable
from zarrloader.text import format_size, listing


class SeriousOmission(NamedTuple):
    """Something that must not be left out without asking, with the sentence that tells the user so."""

    problem: str
    omission: Omission


def find_serious_omission(interpretation: Interpretation, elsewhere: Sequence[Omission]) -> SeriousOmission | None:
    """Return the first serious omission, if any. ``elsewhere`` has the variables that no proposed pattern names."""
    counts = Counter(cohort for _, cohort in interpretation.groups)
    taken = {choice.example.variable.name for cohort in counts for choice in cohort.choices.values()}
    taken_bytes = sum(n * _bytes(c.example.variable) for cohort, n in counts.items() for c in cohort.choices.values())
    omissions = [
        *elsewhere,
        *(each for cohort, count in counts.items() for each in _omitted(cohort, count, interpretation)),
    ]

    placeholders = interpretation.groups[0][0].placeholders or {}
    has_label = (
        interpretation.labels or LABEL in (*interpretation.folders, *placeholders) or any(map(looks_like_label, taken))
    )
    labels = [omission for omission in omissions if omission.is_label]
    if labels and not has_label:
        why = labels[0].reason or "there is not one for each row"
        return SeriousOmission(f"The labels {labels[0].name} would be left out: {why}.", labels[0])

    outlines = {outline(name) for name in taken if outline(name) != name and not name.isdigit()}
    if siblings := [omission for omission in omissions if outline(omission.name) in outlines]:
        names = listing(dict.fromkeys(omission.name for omission in siblings), 4)
        return SeriousOmission(f"{listing(sorted(taken), 4)} would be taken, and {names} left out.", siblings[0])

    if (left_bytes := sum(omission.nbytes for omission in omissions)) > taken_bytes:
        largest = max(omissions, key=lambda omission: omission.nbytes)
        why = f": {largest.reason}" if largest.reason else ""
        return SeriousOmission(
            f"Only {listing(sorted(taken), 4)} ({format_size(taken_bytes)}) would be taken, and "
            f"{format_size(left_bytes)} left out, above all {largest.name}{why}.",
            largest,
        )
    return None


def _omitted(cohort: CohortChoices, count: int, interpretation: Interpretation) -> Iterator[Omission]:
    """Yield the variables that are left out of a cohort of ``count`` groups, apart from those that
    describe features.
    """
    group = cohort.example
    for variable in group.variables.values():
        if variable.is_coordinate:
            continue
        if (
            variable.name in interpretation.skipped
            and variable.role == "plain"
            and not describes_features(variable.name)
        ):
            is_label = is_surely_a_label(variable.name) and _could_label_rows(variable, cohort, interpretation)
            yield Omission(variable.name, count * _bytes(variable), is_label, escape(variable.name))
    for item in group.unreadable:
        if not describes_features(item.name):
            yield Omission(item.name, count * item.nbytes, is_surely_a_label(item.name), reason=item.reason)


def _could_label_rows(variable: Variable, cohort: CohortChoices, interpretation: Interpretation) -> bool:
    """Whether a variable that is named like a label could be the samples' labels, and not something else."""
    size, main = math.prod(variable.data.shape), cohort.choices[interpretation.variable_fields[0]]
    if size <= 1:  # a single value in the only file describes the whole data set
        return size == 1 and len(interpretation.groups) > 1
    # FieldTrip and MNE use "label" for the names of channels, also inside the structs that describe the sensors.
    names_features = size in main.sample_shape
    lies_deeper = len(re.findall("[/.]", variable.name)) > len(re.findall("[/.]", main.example.variable.name))
    return not (names_features or (lies_deeper and cohort.example.contents.matlab))


def _bytes(variable: Variable) -> int:
    return variable.data.value_count * variable.data.dtype.itemsize
