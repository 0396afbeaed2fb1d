"""The ``Proposal``: one possible way to read the sources, as the options that it would add to the request.

``arrangements`` makes proposals, and ``guesser`` tries them.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from zarrloader.ingestion.plan.interpretation import Reason


class Omission(NamedTuple):
    """A file or a variable that would be left out."""

    name: str
    nbytes: int
    is_label: bool
    #: The value of ``--field`` that would take it, if it can be read at all.
    where: str | None = None
    #: Why it cannot be read, if it cannot.
    reason: str | None = None


@dataclass(frozen=True)
class Proposal:
    """Proposals for separate questions are combined with ``+``.

    An empty proposal is the default: each variable is a field, and the files are joined end to end.
    """

    #: What is special about it. Each phrase completes "The sources are read with ...".
    phrases: tuple[str, ...] = ()
    fields: Mapping[str, str] = field(default_factory=dict)
    path_fields: tuple[str, ...] | None = None
    omissions: tuple[Omission, ...] = ()
    #: The answers of the rules that led to it, for ``inspect``.
    reasons: tuple[Reason, ...] = ()
    #: The fields that must be kept. Any other is dropped if it turns out not to fit the samples.
    required: tuple[str, ...] = ()
    #: How many of the rules' answers it goes against. Proposals with fewer are tried first.
    overruled: int = 0
    #: Whether it rests on an unsure rule, so that the user must choose between it and the alternatives.
    unsure: bool = False

    @property
    def description(self) -> str:
        return ", and ".join(self.phrases) or "each variable as a field, and the files end to end"

    def __add__(self, other: Proposal) -> Proposal:
        """Combine two proposals. If both have fields or path fields, those of the first count."""
        return Proposal(
            self.phrases + other.phrases,
            self.fields or other.fields,
            other.path_fields if self.path_fields is None else self.path_fields,
            self.omissions + other.omissions,
            self.reasons + other.reasons,
            self.required + other.required,
            self.overruled + other.overruled,
            self.unsure or other.unsure,
        )


def field_name(wanted: str, taken: Collection[str], fallback: str = "x") -> str:
    """Make a field name that needs no quoting, and that differs from those in ``taken`` even if case is ignored."""
    name = re.sub(r"[\W_]+", "_", wanted).strip("_") or fallback
    folded = {other.lower() for other in taken}
    candidates = (f"{name}{number}" if number > 1 else name for number in range(1, len(folded) + 2))
    return next(candidate for candidate in candidates if candidate.lower() not in folded)
