"""Results on standard output, and hints on standard error. Users' text is never markup."""

from __future__ import annotations

import json
import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from zarrloader.text import format_shape, format_size, listing, plural, printable
from zarrloader.views import numeric_columns

_MOST_CLASSES, _MOST_SPLITS, _LONGEST_RUN = 20, 6, 12


def _width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else 80


def emit_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def say(text: str = "") -> None:
    print(
        textwrap.fill(printable(text), _width(), subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    )


def next_step(*words: str) -> None:
    sys.stdout.flush()
    print(f"next: {printable(shlex.join(['zarrloader', *words]))}", file=sys.stderr)


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False, header_style="bold")
    for title, numeric in zip(head, numeric_columns(head, rows)):
        grid.add_column(Text(printable(title)), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=_width(), highlight=False, force_terminal=sys.stdout.isatty())
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def alike(items: Mapping[str, dict[str, Any]], *keys: str) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Each item under its name, except that a long run that agrees in ``keys`` comes as one, as in ``f0..f79``."""
    for _, group in groupby(items, lambda name: (name.rstrip("0123456789"), [items[name][key] for key in keys])):
        names = list(group)
        if len(names) > _LONGEST_RUN:
            yield f"{names[0]}..{names[-1]}", [items[name] for name in names]
        else:
            yield from ((name, [items[name]]) for name in names)


def split_counts(splits: dict[str, int]) -> str:
    return listing((f"{name} {count:,}" for name, count in splits.items()), 8)


def show_info(info: dict[str, Any]) -> None:
    say(info["path"])
    say(
        f"{plural(info['rows'], 'row')} from {plural(info['source_files'], 'file')} "
        f"({format_size(info['source_bytes'])}), stored in {format_size(info['stored_bytes'])}"
    )
    say()
    rows = []
    for name, run in alike(info["fields"], "shape", "dtype", "layout", "codec"):
        f, size = run[0], format_size(sum(field["stored_bytes"] for field in run))
        rows.append([name, format_shape(tuple(f["shape"])), f["dtype"], f["layout"], f["codec"], size])
    table(["field", "sample", "type", "layout", "codec", "stored"], rows)
    say()
    for name, manifest in info["manifests"].items():
        say(f"manifest {name}@{manifest['version']}: {split_counts(manifest['splits'])}")
    for path, reason in info["skipped"].items():
        say(f"skipped {path}: {reason}")


def show_summary(summary: dict[str, Any]) -> None:
    splits, label = summary["splits"], summary["label"]
    say(f"{summary['name']}@{summary['version']}: {summary['message']}")
    say()
    rows = [
        [name, f"{s['rows']:,}", f"{s['rows'] / summary['rows']:.1%}", f"{s['read_factor']:.2f}x"]
        + ([f"{s['mixing']:.2f}"] if label else [])
        for name, s in splits.items()
    ]
    if excluded := summary["excluded"]:
        rows.append(["(excluded)", f"{excluded:,}", f"{excluded / summary['rows']:.1%}", "", ""][: len(rows[0])])
    table(["split", "rows", "share", "reads", "mixing"][: len(rows[0])], rows)
    say("reads: bytes read for each byte used" + "; mixing: 1.00 is a true shuffle" * bool(label))
    if label:
        shown = dict(list(splits.items())[:_MOST_SPLITS])
        classes = list(dict.fromkeys(name for split in shown.values() for name in split["classes"]))
        shares = [
            [c, *(f"{s['classes'].get(c, 0) / s['rows']:.1%}" for s in shown.values())] for c in classes[:_MOST_CLASSES]
        ]
        say()
        table([label, *shown], shares)
        if len(classes) > _MOST_CLASSES or len(splits) > _MOST_SPLITS:
            say(
                f"({len(shares)} of {len(classes):,} classes in {len(shown)} of {len(splits)} splits; --json gives all)"
            )
    for advice in summary["advice"]:
        say()
        say(advice)


def show_problems(problems: list[str], as_json: bool, fine: str) -> None:
    """Ends the command, with status 1 if there are any."""
    if as_json:
        emit_json({"ok": not problems, "problems": problems})
    else:
        for line in problems or [fine]:
            print(printable(line))
    sys.exit(1 if problems else 0)
