"""The command ``erase``, which asks before it removes rows for good."""

import sys
from typing import Annotated

import typer
from typer import Option

import zarrloader
from zarrloader.cli import output
from zarrloader.cli.common import Json, Repo, Rows, StorageOptions, Where, examples, storage_options
from zarrloader.errors import UsageError
from zarrloader.text import plural, printable


def register(app: typer.Typer) -> None:
    lines = ("zarrloader erase data.zarr --where patient=17", "zarrloader erase data.zarr --rows 10-19,40 --force")
    app.command("erase", epilog=examples(*lines))(_erase)


def _erase(
    repo: Repo,
    where: Where = None,
    rows: Rows = None,
    force: Annotated[
        bool,
        Option("--force", help="Erase without asking first. A script needs this, as it has no terminal to ask on."),
    ] = False,
    cache_dir: Annotated[
        str | None,
        Option(metavar="FOLDER", help="A local cache of this repository, from which the rows are removed too."),
    ] = None,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Remove the values of some rows from the repository for good.

    Choose the rows with --where, --rows or both. The other rows keep their numbers, values and splits. An erased row is
    in no split of any version, and no append brings it back. The command asks before it erases.
    """
    options = storage_options(storage_option)
    repository = zarrloader.open(repo, storage_options=options, cache_dir=cache_dir)
    if not force and (count := _count(repo, options, where, rows)):
        what = f"{plural(count, 'row')} of the {len(repository):,} in {repository.path}"
        if not (sys.stdin and sys.stdin.isatty()):
            raise UsageError(f"This would erase {what} for good, and there is no terminal to ask on. Pass --force.")
        typer.confirm(f"Erase {printable(what)}? This cannot be undone.", abort=True, err=True)
    before = len(repository.erased)
    total = len(repository.erase(where=where, rows=rows).erased)
    if as_json:
        return output.emit_json({"erased": total - before, "erased_in_all": total})
    output.say(f"erased {plural(total - before, 'row')}, and {total:,} in all")


def _count(repo: str, options: dict[str, object], where: list[str] | None, rows: str | None) -> int:
    """The number of rows that the options choose and that are not erased yet."""
    # Imported here, so that --help stays quick.
    from zarrloader.erasing.request import EraseRequest
    from zarrloader.storage import open_storage
    from zarrloader.store.catalogue import read_catalogue
    from zarrloader.store.store import Store

    storage = open_storage(repo, options)
    store = Store(storage, read_catalogue(storage))
    return len(EraseRequest.of(where, rows, store.rows).rows_left(store))
