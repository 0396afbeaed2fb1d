"""One way to read the sources, as the options that it would add."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from zarrloader.ingestion.plan.interpretation import Reason


class Omission(NamedTuple):
    """A file or a variable that a reading leaves out."""

    name: str
    nbytes: int
    is_label: bool
    #: What ``--field`` would take it by, if it can be read at all.
    where: str | None = None
    #: Why it cannot be read, if it cannot.
    reason: str | None = None


@dataclass(frozen=True)
class Proposal:
    #: Completes "The sources are read with ...". Empty for the default: files are parts, and variables are fields.
    phrases: tuple[str, ...] = ()
    fields: Mapping[str, str] = field(default_factory=dict)
    path_fields: tuple[str, ...] | None = None
    omissions: tuple[Omission, ...] = ()
    reasons: tuple[Reason, ...] = ()
    #: Fields are dropped if they do not fit the samples, all but these.
    required: tuple[str, ...] = ()
    #: How many of the rules' answers it goes against.
    overruled: int = 0
    #: Set where a rule was unsure of it, so that only the user can choose for or against it.
    unsure: bool = False

    @property
    def description(self) -> str:
        return ", and ".join(self.phrases) or "each variable as a field, and the files end to end"

    def __add__(self, other: Proposal) -> Proposal:
        """Both together. Where both name fields, the first counts."""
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
    """A name that needs no quoting, and that differs from the others in any letter case."""
    name = re.sub(r"[\W_]+", "_", wanted).strip("_") or fallback
    folded = {other.lower() for other in taken}
    candidates = (f"{name}{number}" if number > 1 else name for number in range(1, len(folded) + 2))
    return next(candidate for candidate in candidates if candidate.lower() not in folded)
