"""Lays out a manifest's splits, summary and log as tables, for the command line, notebooks and the report."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from zarrloader.text import listing
from zarrloader.views import Table, View

if TYPE_CHECKING:  # the command line imports this module before it knows that it needs pydantic
    from zarrloader.manifest.committed import CommittedManifest

_EXCLUDED = "(excluded)"
_UNCOMMITTED = "(file)"


def manifest_view(manifest: CommittedManifest) -> View:
    document = manifest.document
    placed = sum(document.split_rows.values())
    rows = [[name, f"{count:,}", f"{count / placed:.1%}"] for name, count in document.split_rows.items()]
    if document.excluded_rows > 0:
        rows.append([_EXCLUDED, f"{document.excluded_rows:,}", ""])
    return View(f"Manifest {manifest.title}", document.message, Table(["split", "rows", "share"], rows))


def splits_table(summary: dict[str, Any], names: list[str], with_excluded: bool) -> Table:
    """A line for each of the splits ``names``, from the result of ``Manifest.summary``."""
    head = ["split", "rows", "share", "reads"]
    if summary["label"]:
        head.append("mixing")

    def row(name: str, count: int, *figures: str) -> list[str]:
        cells = [name, f"{count:,}", f"{count / summary['rows']:.1%}", *figures]
        return cells + [""] * (len(head) - len(cells))

    rows = []
    for name in names:
        split = summary["splits"][name]
        figures = [f"{split['read_factor']:.2f}x"]
        if summary["label"]:
            figures.append(f"{split['mixing']:.2f}")
        rows.append(row(name, split["rows"], *figures))
    if with_excluded and summary["excluded"]:
        rows.append(row(_EXCLUDED, summary["excluded"]))
    return Table(head, rows)


def class_totals(summary: dict[str, Any], names: list[str]) -> dict[str, int]:
    """The rows of each class in some splits of a summary, in the order in which the classes first appear."""
    totals: dict[str, int] = {}
    for name in names:
        for label, count in summary["splits"][name]["classes"].items():
            totals[label] = totals.get(label, 0) + count
    return totals


def class_shares_table(summary: dict[str, Any], names: list[str], classes: list[str]) -> Table:
    splits = [summary["splits"][name] for name in names]
    rows = []
    for label in classes:
        shares = [split["classes"].get(label, 0) / split["rows"] for split in splits]
        rows.append([label, *(f"{share:.1%}" for share in shares)])
    return Table([summary["label"], *names], rows)


def split_counts(splits: Mapping[str, int], most: int = 8) -> str:
    return listing((f"{name} {count:,}" for name, count in splits.items()), most)


def log_table(log: list[dict[str, Any]], prefix: str = "", most_splits: int = 8) -> Table:
    rows = []
    for entry in log:
        version = _UNCOMMITTED if entry["version"] is None else f"{prefix}{entry['version']}"
        minute = (entry["time"] or "")[: len("2000-01-01T00:00")].replace("T", " ")
        rows.append([version, entry["id"], minute, entry["message"], split_counts(entry["splits"], most_splits)])
    return Table(["version", "id", "time (UTC)", "message", "rows"], rows)
