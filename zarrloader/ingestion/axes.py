"""Which axis runs over the samples."""

from __future__ import annotations

import re
from collections.abc import Sequence

from zarrloader.errors import SourceError
from zarrloader.ingestion.options import Options
from zarrloader.ingestion.variables import Candidate, Group
from zarrloader.text import format_shape, listing

_LABEL = re.compile(r"(.*[_./])?(y|labels?|lbls?|targets?|class|gnd|1)([_./].*)?", re.IGNORECASE)
#: Variables that describe the features. Their length says nothing about where the samples are.
_ABOUT_FEATURES = re.compile(
    r".*(feature_?names?|columns|channels?|genes?|wavelengths?|mean|std|sigma|scale|classes|class_?names?)",
    re.IGNORECASE,
)


def looks_like_label(name: str) -> bool:
    return bool(_LABEL.fullmatch(name))


def fitting_axes(candidate: Candidate, rows: int, preferred: int | None) -> list[int]:
    """The axes along which a variable has one entry for each sample; only one, unless it is in doubt."""
    own = candidate.variable.axis
    fitting = [axis for axis in candidate.axes if candidate.shape[axis] == rows and own in (None, axis)]
    return [preferred] if preferred in fitting and preferred is not None else fitting[:1] if rows == 1 else fitting


def guess_axis(group: Group, first: Candidate, others: Sequence[Candidate], options: Options) -> int:
    """0, or the only axis on which the variables agree."""
    axes = [axis for axis in first.axes if first.shape[axis] > 1]
    if first.variable.cell_axes and len(axes) == 1:
        return axes[0]
    if not options.fields:
        others = [other for other in others if not _ABOUT_FEATURES.fullmatch(other.variable.name)]
    support = {a: [other for other in others if fitting_axes(other, first.shape[a], None)] for a in axes}
    enough = max(1, len(others)) if options.fields else 1
    agreed = [axis for axis in axes if len(support[axis]) >= enough]
    if len(agreed) > 1 and group.contents.matlab:
        labelled = [a for a in agreed if any(looks_like_label(other.variable.name) for other in support[a])]
        agreed = labelled or agreed
        # Rows that line up in every variable are MATLAB's usual table; anything else may be either way.
        if agreed[0] == 0 and all(other.shape[0] == first.shape[0] for a in agreed for other in support[a]):
            return 0
    elif 0 in agreed:
        return 0
    if len(agreed) > 1:
        readings = [
            f"  {first.shape[axis]:,} samples, with {listing((other.variable.name for other in support[axis]), 4)}:\n"
            f"    {options.command('--sample-axis', str(axis))}"
            for axis in agreed
        ]
        raise SourceError(
            "\n".join([f"{group.source.url}: {first.describe()} can be read in more than one way.", *readings])
        )
    return agreed[0] if agreed else next(iter(first.axes), 0)


def batch_evidence(mains: Sequence[tuple[Group, Candidate]], others: Sequence[Candidate]) -> str | None:
    """Why files that would each be one sample look like batches instead, if they do."""
    group, first = mains[0]
    for other_group, other in mains:
        changed = [i for i, pair in enumerate(zip(first.shape, other.shape)) if pair[0] != pair[1]]
        if changed == [0] and len(first.shape) == len(other.shape):
            return (
                f"{group.source.name} is {format_shape(first.shape)} and "
                f"{other_group.source.name} is {format_shape(other.shape)}"
            )
    for other in others:
        long = [length for length in other.shape if length > 1]
        shared = first.shape[:1] == other.shape[:1] or (len(long) == 1 and looks_like_label(other.variable.name))
        if shared and long and long[0] in first.shape and other.shape[0] in (1, long[0]) and first.shape[0] > 1:
            return f"in {group.source.name}, {first.describe()} and {other.describe()} share a count"
    return None
