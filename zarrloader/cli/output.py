"""Prints for the commands. Results go to standard output, and hints go to standard error.

Users' text, such as a file's name, is escaped, and is never treated as markup.
"""

from __future__ import annotations

import json
import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import typer

from zarrloader.manifest.display import class_shares_table, class_totals, split_counts, splits_table
from zarrloader.text import format_shape, format_size, is_quiet, plural, printable, printable_lines
from zarrloader.views import Table

#: A table shows only as much as fits a terminal. --json gives everything.
_MOST_CLASSES = 20
_MOST_SPLITS = 6
_LONGEST_RUN = 12
_PIPED_WIDTH = 80


def _width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPED_WIDTH


def emit_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def say(text: str = "") -> None:
    """Print text, wrapped to the terminal's width."""
    wrapper = textwrap.TextWrapper(_width(), subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    print(wrapper.fill(printable(text)))


def next_step(*words: str, lead: str = "next") -> None:
    """Suggest a further ``zarrloader`` command, with these words as its arguments."""
    sys.stdout.flush()
    if not is_quiet():
        print(f"{lead}: {printable(shlex.join(['zarrloader', *words]))}", file=sys.stderr)


def show_table(table: Table) -> None:
    head, *lines = table.lines()
    if len(head) > _width() or not all(line.isascii() for line in [head, *lines]):
        return _show_folded(table)
    typer.secho(head.rstrip(), bold=True)
    for line in lines:
        print(line.rstrip())


def _show_folded(table: Table) -> None:
    """Print a table through Rich, which folds long cells and knows every character's width, but imports slowly."""
    from rich.console import Console
    from rich.table import Table as Grid
    from rich.text import Text

    grid = Grid(box=None, pad_edge=False, header_style="bold")
    for title, numeric in zip(table.head, table.numeric_columns()):
        grid.add_column(Text(printable(title)), justify="right" if numeric else "left", overflow="fold")
    for row in table.rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=_width(), highlight=False, force_terminal=sys.stdout.isatty())
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def alike(items: Mapping[str, dict[str, Any]], *keys: str) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Yield each item under its name, but a long run of numbered items that agree in ``keys`` as one, named
    ``f0..f79``.
    """
    for _, group in groupby(items, lambda name: (name.rstrip("0123456789"), [items[name][key] for key in keys])):
        names = list(group)
        if len(names) > _LONGEST_RUN:
            yield f"{names[0]}..{names[-1]}", [items[name] for name in names]
        else:
            yield from ((name, [items[name]]) for name in names)


def _static_row(item: tuple[str, dict[str, Any]]) -> list[str]:
    name, static = item
    shape = format_shape(tuple(static["shape"]), static["axes"])
    return [name, shape, static["dtype"], "coordinate" if static["coordinate"] else "variable"]


def show_info(info: dict[str, Any]) -> None:
    say(info["path"])
    say(
        f"{plural(info['rows'], 'row')} from {plural(info['source_files'], 'file')} "
        f"({format_size(info['source_bytes'])}), stored in {format_size(info['stored_bytes'])}"
    )
    say()
    rows = []
    for name, run in alike(info["fields"], "shape", "axes", "dtype", "layout", "codec"):
        first = run[0]
        size = format_size(sum(field["stored_bytes"] for field in run))
        shape = format_shape(tuple(first["shape"]), first["axes"])
        rows.append([name, shape, first["dtype"], first["layout"], first["codec"], size])
    show_table(Table(["field", "sample", "type", "layout", "codec", "stored"], rows))
    say()
    if info["statics"]:
        show_table(Table(["static", "shape", "type", "role"], list(map(_static_row, info["statics"].items()))))
        say()
    for name, manifest in info["manifests"].items():
        say(f"manifest {name}@{manifest['version']}: {split_counts(manifest['splits'])} (id {manifest['id']})")
    for path, reason in info["skipped"].items():
        say(f"skipped {path}: {reason}")


def _show_classes(summary: dict[str, Any]) -> None:
    splits = list(summary["splits"])
    shown_splits = splits[:_MOST_SPLITS]
    classes = list(class_totals(summary, shown_splits))
    shown_classes = classes[:_MOST_CLASSES]
    show_table(class_shares_table(summary, shown_splits, shown_classes))
    if shown_classes != classes or shown_splits != splits:
        say(
            f"({len(shown_classes)} of {len(classes):,} classes in {len(shown_splits)} of {len(splits)} splits; "
            "--json gives all)"
        )


def show_summary(summary: dict[str, Any]) -> None:
    ref = summary["file"] or f"{summary['name']}@{summary['version']}"
    say(f"{ref}: {summary['message']}")
    say(f"id {summary['id']}")
    say()
    show_table(splits_table(summary, list(summary["splits"]), with_excluded=True))
    legend = "reads: bytes read for each byte used"
    if summary["label"]:
        say(f"{legend}; mixing: 1.00 is a true shuffle")
        say()
        _show_classes(summary)
    else:
        say(legend)
    for advice in summary["advice"]:
        say()
        print(printable_lines(advice))


def show_problems(problems: list[str], as_json: bool, fine: str, **scope: list[str]) -> None:
    """Print a check's problems, or ``fine`` if there are none, and exit.

    ``scope`` lists what was and was not checked.
    """
    if as_json:
        emit_json({"ok": not problems, "problems": problems, **scope})
    else:
        for line in problems or [fine]:
            print(printable(line))
        for heading, lines in scope.items():
            for line in lines:
                say(f"{heading.replace('_', ' ')} for {line}")
    sys.exit(1 if problems else 0)
