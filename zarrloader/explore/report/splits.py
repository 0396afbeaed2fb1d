"""The section on the splits' sizes and classes."""

from __future__ import annotations

from typing import Any, NamedTuple

from zarrloader.manifest.tables import class_shares_table, class_totals, splits_table
from zarrloader.text import listing, plural
from zarrloader.views import Table

#: As many columns as the page is wide, and as many lines as fit a screen.
_MOST_SPLITS = 12
MOST_CLASSES = 24


class ClassShares(NamedTuple):
    label: str
    table: Table
    note: str | None


class SplitsSection(NamedTuple):
    table: Table
    note: str
    classes: ClassShares | None
    findings: list[str]


def splits_section(summary: dict[str, Any]) -> SplitsSection:
    names = list(summary["splits"])[:_MOST_SPLITS]
    table = splits_table(summary, names, with_excluded=False)
    note = f"Reads: bytes read for each byte used. {plural(summary['excluded'], 'row')} excluded."
    if len(summary["splits"]) > _MOST_SPLITS:
        note += f" Only the first {_MOST_SPLITS} splits are shown."
    if not summary["label"]:
        return SplitsSection(table, note, None, [])

    totals = class_totals(summary, names)
    findings = []
    for name in names:
        absent = [label for label in totals if label not in summary["splits"][name]["classes"]]
        if absent:
            findings.append(f"{name} has no rows of {summary['label']} {listing(absent, 5)}.")
    return SplitsSection(table, note, _largest_classes(summary, names, totals), findings)


def _largest_classes(summary: dict[str, Any], names: list[str], totals: dict[str, int]) -> ClassShares:
    largest = set(sorted(totals, key=lambda label: -totals[label])[:MOST_CLASSES])
    shown = [label for label in totals if label in largest]
    note = f"The largest {len(shown)} of {len(totals):,} classes." if len(shown) < len(totals) else None
    return ClassShares(summary["label"], class_shares_table(summary, names, shown), note)
