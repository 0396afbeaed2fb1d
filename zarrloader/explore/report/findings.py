"""A finding is a problem that the report lists at its top, together with what to do about it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from zarrloader.text import listing, plural

#: With more skipped sources than this, one finding stands for them all.
_MOST_SKIPPED = 3


class Finding(NamedTuple):
    problem: str
    advice: str
    #: A command to paste into a shell, which is shown after the advice.
    command: str = ""


def from_advice(text: str) -> Finding:
    """Split a manifest summary's advice into its first sentence, the rest, and any command on a line of its own."""
    prose, _, command = text.partition("\n  ")
    problem, _, advice = prose.partition(". ")
    return Finding(f"{problem}.", advice, command)


def skipped_sources(reasons: Mapping[str, str]) -> list[Finding]:
    mend = "Mend or replace the source, and ingest again with --append to add its rows."
    if len(reasons) > _MOST_SKIPPED:
        problem = f"Ingest skipped {plural(len(reasons), 'source')}: {listing(reasons, _MOST_SKIPPED)}."
        return [Finding(problem, f"zarrloader info --json gives the reason for each. {mend}")]
    return [Finding(f"{path} was skipped at ingest: {why}.", mend) for path, why in reasons.items()]
