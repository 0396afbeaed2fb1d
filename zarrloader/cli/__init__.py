"""The command line. Each command parses its arguments, calls the Python API, and prints the result.

Heavy modules are imported inside the commands, so that ``--help`` and shell completion stay quick.
"""

from __future__ import annotations

import copy
import os
import sys
import warnings
from typing import Any

import typer

from zarrloader.cli import erase, export, ingest, manifest, repository, split
from zarrloader.cli.common import Quiet, new_app
from zarrloader.errors import UsageError, ZarrloaderError
from zarrloader.text import is_quiet, printable_lines

app = new_app(
    "Ingest arrays and tables into Zarr, and train on shuffled batches.",
    'zarrloader ingest "data/*.npy" --to data.zarr',
    "zarrloader split data.zarr --ratios train=0.8,test=0.2",
    completion=True,
)
ingest.register(app)
split.register(app)
repository.register(app)
export.register(app)
erase.register(app)
app.add_typer(manifest.app, name="manifest")


def _version(asked: bool) -> None:
    if asked:
        from zarrloader import __version__

        print(f"zarrloader {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_version, is_eager=True, help="Print the version and exit."
    ),
    quiet: Quiet = False,
) -> None:
    pass


def _show_warning(message: Any, *details: Any, **more: Any) -> None:
    if not is_quiet():
        print(f"warning: {printable_lines(message)}", file=sys.stderr)


def _app_for(arguments: list[str]) -> typer.Typer:
    """A copy of the app with only the command that is called. Typer would spend time on every option of the others."""
    name = next((word for word in arguments if word not in ("-q", "--quiet")), None)
    narrowed = copy.copy(app)
    narrowed.registered_commands = [command for command in app.registered_commands if command.name == name]
    narrowed.registered_groups = [group for group in app.registered_groups if group.name == name]
    return narrowed if narrowed.registered_commands or narrowed.registered_groups else app


def main() -> None:
    """Run the command line. Our own errors are printed without a traceback, and set the exit status."""
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # looking for them opens every installed package
    warnings.showwarning = _show_warning
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            _app_for(sys.argv[1:])(prog_name="zarrloader")
        finally:
            sys.stdout.flush()
    except ZarrloaderError as error:
        print(f"error: {printable_lines(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
