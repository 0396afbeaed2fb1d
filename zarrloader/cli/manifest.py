"""The commands under ``manifest``, which show, edit, compare and check manifests."""

import io
import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from zarrloader.cli import output
from zarrloader.cli.common import (
    Force,
    Json,
    Message,
    Ref,
    Repo,
    Rows,
    StorageOptions,
    Where,
    examples,
    new_app,
    open_repository,
)
from zarrloader.errors import ManifestError, ZarrloaderError
from zarrloader.manifest.display import log_table, split_counts
from zarrloader.text import notice, plural
from zarrloader.views import Table

if TYPE_CHECKING:  # importing it would slow down --help and shell completion
    from zarrloader.manifest.manifest import Manifest

app = new_app("List, edit, compare and check manifests.", "zarrloader manifest log data.zarr")

#: Lets `--where a=1 b=2` mean two conditions.
_MORE_CONDITIONS = {"allow_extra_args": True}
_NO_SPLIT = "(no split)"


def _command(name: str, *arguments: str, **settings: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    lines = (f"zarrloader manifest {name} data.zarr {line}".rstrip() for line in arguments or [""])
    return app.command(name, epilog=examples(*lines), context_settings=settings)


def _show(manifest: "Manifest", as_json: bool) -> None:
    if as_json:
        return output.emit_json(manifest.summary())
    output.show_summary(manifest.summary())


def _conditions(ref: str, where: list[str] | None, extra: list[str]) -> tuple[str, list[str]]:
    """Return the manifest and all the conditions. In ``--where a=1 b=2``, the parser takes b=2 for the manifest."""
    if where and set(ref) & set("=<>") and not os.path.isfile(ref):
        return "default", [*where, ref, *extra]
    return ref, [*(where or []), *extra]


@_command("list")
def _list(repo: Repo, storage_option: StorageOptions = None, as_json: Json = False) -> None:
    """List the manifests, each at its latest version."""
    manifests = open_repository(repo, storage_option).manifests()
    if as_json:
        listed = [{"name": m.name, "version": m.version, "id": m.id, "splits": m.splits} for m in manifests]
        return output.emit_json(listed)
    rows = [[m.name, str(m.version), m.id, split_counts(m.splits)] for m in manifests]
    output.show_table(Table(["manifest", "version", "id", "rows"], rows))


@_command("show", "default@2")
def _show_command(
    repo: Repo, ref: Ref = "default", storage_option: StorageOptions = None, as_json: Json = False
) -> None:
    """Show a manifest's splits.

    For each split, this gives the number of rows, the share of each class, the bytes that are read for each byte used,
    and how well its batches are mixed.
    """
    _show(open_repository(repo, storage_option).manifest(ref), as_json)


@_command("log")
def _log(repo: Repo, ref: Ref = "default", storage_option: StorageOptions = None, as_json: Json = False) -> None:
    """List a manifest's versions, newest first."""
    log = open_repository(repo, storage_option).manifest(ref).log()
    if as_json:
        return output.emit_json(log)
    output.show_table(log_table(log))


@_command("check")
def _check(repo: Repo, ref: Ref = "default", storage_option: StorageOptions = None, as_json: Json = False) -> None:
    """Check a manifest for damage and for leaks between splits.

    This looks for groups that lie in several splits, and for equal samples in two splits. It also says what it could
    not check. The exit status is 1 if it finds a problem.
    """
    manifest = open_repository(repo, storage_option).manifest(ref)
    found = manifest.check()
    shown = ref if manifest.version is None else f"{manifest.name}@{manifest.version}"
    fine = f"ok: these checks found nothing in {shown} (id {manifest.id})"
    output.show_problems(found, as_json, fine, checked=found.checked, not_checked=found.not_checked)


@_command("duplicates", "", "--fields title,text")
def _duplicates(
    repo: Repo,
    ref: Ref = "default",
    fields: Annotated[
        str | None,
        Option(
            metavar="FIELD,...",
            help="The fields whose values are compared. By default, the fields that hold the sample itself are.",
        ),
    ] = None,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """List the held-out rows that equal a training row.

    The row numbers are printed with commas between them, as "manifest exclude --rows" takes them.
    """
    names = None if fields is None else [name.strip() for name in fields.split(",")]
    rows = open_repository(repo, storage_option).manifest(ref).duplicates(names).tolist()
    if as_json:
        return output.emit_json(rows)
    print(*rows, sep=",")
    notice(f"{plural(len(rows), 'held-out row')} also occur{'s' * (len(rows) == 1)} in training.")


@_command("export", "> splits.json")
def _export(repo: Repo, ref: Ref = "default", storage_option: StorageOptions = None, as_json: Json = False) -> None:
    """Print a manifest as JSON.

    You can keep the file with your code, give it in place of a manifest's name, or edit it and then commit it.
    """
    print(open_repository(repo, storage_option).manifest(ref).export(), end="")


@_command("commit", "splits.json -m 'drop the noisy files'")
def _commit(
    repo: Repo,
    file: Annotated[str, Argument(metavar="FILE.json", help="A file from manifest export, which you may have edited.")],
    message: Message = None,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Commit an exported manifest as the next version."""
    _show(open_repository(repo, storage_option).commit(Path(file), message), as_json)


@_command("edit")
def _edit(
    repo: Repo,
    ref: Ref = "default",
    message: Message = None,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Edit a manifest in $EDITOR, and commit the result.

    If the result is refused, your edit is kept in a file, which the error names.
    """
    repository = open_repository(repo, storage_option)
    text = repository.manifest(ref).export().encode()
    with tempfile.NamedTemporaryFile(prefix="manifest-", suffix=".json", delete=False) as file:
        file.write(text)
    editor = os.environ.get("EDITOR") or os.environ.get("VISUAL") or "vi"
    try:
        if subprocess.run(f"{editor} {shlex.quote(file.name)}", shell=True).returncode:
            raise ManifestError(f"The editor ({editor}) failed, so nothing was committed. Check $EDITOR.")
        with open(file.name, "rb") as edited:
            changed = edited.read() != text
        manifest = repository.commit(file.name, message) if changed else None
    except ZarrloaderError as error:
        raise ManifestError(
            f"{error}\nYour edit is kept in {file.name}; `zarrloader manifest commit` takes it."
        ) from None
    os.unlink(file.name)
    if manifest is None:
        return notice("Nothing was changed, so nothing was committed.")
    _show(manifest, as_json)


@_command("move", "--where label=cat --to test", "--rows 10-19,40 --to eval", **_MORE_CONDITIONS)
def _move(
    context: typer.Context,
    repo: Repo,
    to: Annotated[str, Option(metavar="SPLIT", help="The split that the rows are moved to.")],
    ref: Ref = "default",
    where: Where = None,
    rows: Rows = None,
    message: Message = None,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Move some rows to a split, as a new version.

    Choose the rows with --where, --rows or both.
    """
    ref, where = _conditions(ref, where, context.args)
    manifest = open_repository(repo, storage_option).manifest(ref)
    _show(manifest.move(to=to, where=where, rows=rows, message=message), as_json)


@_command("exclude", "--where 'source_file=bad_*'", **_MORE_CONDITIONS)
def _exclude(
    context: typer.Context,
    repo: Repo,
    ref: Ref = "default",
    where: Where = None,
    rows: Rows = None,
    message: Message = None,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Take some rows out of every split, as a new version.

    Choose the rows with --where, --rows or both. Their values stay in the repository; "zarrloader erase" removes those.
    """
    ref, where = _conditions(ref, where, context.args)
    manifest = open_repository(repo, storage_option).manifest(ref)
    _show(manifest.exclude(where=where, rows=rows, message=message), as_json)


@_command("diff", "default@2 default@3")
def _diff(
    repo: Repo,
    old: Annotated[str, Argument(metavar="REF", help="The earlier version.")],
    new: Annotated[str, Argument(metavar="REF", help="The later version.")],
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Compare two versions of a manifest.

    This counts the rows that moved between each pair of splits, and lists the settings of the order that changed.
    """
    repository = open_repository(repo, storage_option)
    first, second = repository.manifest(old), repository.manifest(new)
    moved = first.diff(second)
    before = json.loads(first.export())["order"]
    after = json.loads(second.export())["order"]
    order = {key: [before[key], after[key]] for key in before if before[key] != after[key]}
    if as_json:
        moves = [{"from": source, "to": target, "rows": count} for (source, target), count in moved.items()]
        return output.emit_json({"moved": moves, "order": order})
    if moved:
        rows = [[source or _NO_SPLIT, target or _NO_SPLIT, f"{count:,}"] for (source, target), count in moved.items()]
        output.show_table(Table(["from", "to", "rows"], rows))
    output.say(f"{plural(sum(moved.values()), 'row')} moved")
    for key, (was, now) in order.items():
        output.say(f"order: {key} changed from {was} to {now}")


@_command("revert", "default@2")
def _revert(
    repo: Repo,
    ref: Annotated[str, Argument(metavar="REF", help="The version to go back to, as NAME@VERSION or NAME@ID.")],
    message: Message = None,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Go back to an earlier version, by committing it again.

    The versions in between stay in the log.
    """
    _show(open_repository(repo, storage_option).manifest(ref).revert(message), as_json)


@_command("order", "--split train --epoch 3 --out order.npy")
def _order(
    repo: Repo,
    ref: Ref = "default",
    split: Annotated[str, Option("--split", metavar="SPLIT", help="The split whose rows are ordered.")] = "train",
    epoch: Annotated[int, Option(metavar="N", help="The epoch, counted from 0.")] = 0,
    out: Annotated[
        str | None,
        Option(
            metavar="FILE.npy",
            help="Save the row numbers in this NumPy file. By default they are printed, one on each line.",
        ),
    ] = None,
    force: Force = False,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Print a split's row numbers in the order of one epoch."""
    import numpy as np

    from zarrloader.storage.outputs import write_outputs

    order = open_repository(repo, storage_option).manifest(ref).order(split, epoch)
    if out is None:
        if as_json:
            return output.emit_json(order.tolist())
        return print(*order.tolist(), sep="\n")
    saved = io.BytesIO()
    np.save(saved, order)
    write_outputs({out: saved.getvalue()}, force)
    if as_json:
        return output.emit_json({"out": out, "rows": len(order)})
    output.say(f"wrote {plural(len(order), 'row number')} to {out}")
