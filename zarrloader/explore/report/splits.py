"""Gathers the report's section on the sizes of the splits and their shares of each class."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from zarrloader.explore.report.findings import Finding
from zarrloader.manifest.display import class_shares_table, class_totals
from zarrloader.manifest.split_view import SplitView
from zarrloader.manifest.summary import BATCH
from zarrloader.order.shuffle_score import POOR_MIXING
from zarrloader.text import listing, plural
from zarrloader.views import Table

#: This many splits fit across the page, and this many classes fit on a screen.
_MOST_SPLITS = 12
MOST_CLASSES = 24


class ClassShares(NamedTuple):
    label: str
    table: Table
    note: str | None


class SplitsSection(NamedTuple):
    table: Table
    notes: list[str]
    classes: ClassShares | None
    findings: list[Finding]


def splits_section(summary: dict[str, Any], views: dict[str, SplitView]) -> SplitsSection:
    names = list(summary["splits"])[:_MOST_SPLITS]
    table = _splits_table(summary, [views[name] for name in names])
    notes = []
    if len(summary["splits"]) > _MOST_SPLITS:
        notes.append(f"Only the first {_MOST_SPLITS} splits are shown.")
    if summary["excluded"]:
        notes.append(f"Excluded from every split: {plural(summary['excluded'], 'row')}.")
    notes.append("Neighbouring rows are read together, so a split whose rows lie among others reads more than it uses.")
    if not summary["label"]:
        return SplitsSection(table, notes, None, [])

    notes.append(
        f"The mixing score says how far a batch of {BATCH} rows strays from the split's shares of {summary['label']}. "
        f"A true shuffle has 1, and above {POOR_MIXING} is poor. With few batches, the score varies by chance."
    )
    totals = class_totals(summary, names)
    findings = list(_absent_classes(summary, [views[name] for name in names], totals))
    return SplitsSection(table, notes, _largest_classes(summary, names, totals), findings)


def _splits_table(summary: dict[str, Any], splits: list[SplitView]) -> Table:
    head = ["split", "rows", "share", "bytes read for each byte used"]
    if summary["label"]:
        head.append("mixing score")
    rows = []
    for split in splits:
        figures = summary["splits"][split.name]
        cells = [split.name, f"{split.rows:,}", f"{split.rows / summary['rows']:.1%}", f"{figures['read_factor']:.2f}"]
        if summary["label"]:
            cells.append("not shuffled" if split.for_evaluation else f"{figures['mixing']:.2f}")
        rows.append(cells)
    return Table(head, rows)


def _absent_classes(summary: dict[str, Any], splits: list[SplitView], totals: dict[str, int]) -> Iterator[Finding]:
    """Yield a finding for each split that lacks some of the classes."""
    label = summary["label"]
    for split in splits:
        absent = [name for name in totals if name not in summary["splits"][split.name]["classes"]]
        if not absent:
            continue
        use = "tested" if split.for_evaluation else "trained"
        advice = f"No model is {use} on such rows there. If that is not intended, split again with --stratify {label}."
        if too_rare := [name for name in absent if totals[name] < len(splits)]:
            advice += f" That needs a row for each split, so first add or exclude rows of {listing(too_rare, 5)}."
        yield Finding(f"{split.name} has no rows whose {label} is {listing(absent, 5)}.", advice)


def _largest_classes(summary: dict[str, Any], names: list[str], totals: dict[str, int]) -> ClassShares:
    largest = set(sorted(totals, key=lambda label: -totals[label])[:MOST_CLASSES])
    shown = [label for label in totals if label in largest]
    note = f"The largest {len(shown)} of {len(totals):,} classes." if len(shown) < len(totals) else None
    return ClassShares(summary["label"], class_shares_table(summary, names, shown), note)
