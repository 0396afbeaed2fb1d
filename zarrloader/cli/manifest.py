"""``manifest ...``."""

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
from zarrloader.cli.common import Force, Json, Message, Ref, Repo, StorageOptions, examples, new_app, open_repository
from zarrloader.errors import ManifestError, ZarrloaderError
from zarrloader.manifest.display import log_table, split_counts
from zarrloader.text import notice, plural
from zarrloader.views import Table

if TYPE_CHECKING:  # importing it would slow down --help and shell completion
    from zarrloader.manifest.manifest import Manifest

app = new_app("List, edit, compare and check manifests.", "zarrloader manifest log data.zarr")

_Where = Annotated[
    list[str] | None,
    Option(metavar="COND", help="FIELD=VALUE[,VALUE...], or !=, <, <=, >, >=. Repeatable: all must hold."),
]
_Rows = Annotated[str | None, Option(metavar="10-19,40", help="Row ranges, which include both ends.")]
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
    """The manifest and all the conditions, where a second condition was taken for the manifest."""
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
    """Show splits, class shares, read cost and mixing."""
    _show(open_repository(repo, storage_option).manifest(ref), as_json)


@_command("log")
def _log(repo: Repo, ref: Ref = "default", storage_option: StorageOptions = None, as_json: Json = False) -> None:
    """Show the versions, newest first."""
    log = open_repository(repo, storage_option).manifest(ref).log()
    if as_json:
        return output.emit_json(log)
    output.show_table(log_table(log))


@_command("check")
def _check(repo: Repo, ref: Ref = "default", storage_option: StorageOptions = None, as_json: Json = False) -> None:
    """Look for damage, leaking groups and samples in two splits."""
    manifest = open_repository(repo, storage_option).manifest(ref)
    found = manifest.check()
    shown = ref if manifest.version is None else f"{manifest.name}@{manifest.version}"
    fine = f"ok: these checks found nothing in {shown} (id {manifest.id})"
    output.show_problems(found, as_json, fine, checked=found.checked, not_checked=found.not_checked)


@_command("duplicates", "", "--fields title,text")
def _duplicates(
    repo: Repo,
    ref: Ref = "default",
    fields: Annotated[str | None, Option(metavar="FIELD,...", help="What to compare. Default: the sample.")] = None,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Print the held-out rows that equal a training row, as `exclude --rows` takes them."""
    names = None if fields is None else [name.strip() for name in fields.split(",")]
    rows = open_repository(repo, storage_option).manifest(ref).duplicates(names).tolist()
    if as_json:
        return output.emit_json(rows)
    print(*rows, sep=",")
    notice(f"{plural(len(rows), 'held-out row')} also occur{'s' * (len(rows) == 1)} in training.")


@_command("export", "> splits.json")
def _export(repo: Repo, ref: Ref = "default", storage_option: StorageOptions = None, as_json: Json = False) -> None:
    """Print a manifest as JSON to keep, use in its place, or edit."""
    print(open_repository(repo, storage_option).manifest(ref).export(), end="")


@_command("commit", "splits.json -m 'drop the noisy files'")
def _commit(
    repo: Repo,
    file: Annotated[str, Argument(metavar="FILE.json", help="An export, edited or not.")],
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
    """Export a manifest, open it in $EDITOR, and commit it."""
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
    to: Annotated[str, Option(metavar="SPLIT", help="Where the rows go.")],
    ref: Ref = "default",
    where: _Where = None,
    rows: _Rows = None,
    message: Message = None,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Move some rows to a split."""
    ref, where = _conditions(ref, where, context.args)
    manifest = open_repository(repo, storage_option).manifest(ref)
    _show(manifest.move(to=to, where=where, rows=rows, message=message), as_json)


@_command("exclude", "--where 'source_file=bad_*'", **_MORE_CONDITIONS)
def _exclude(
    context: typer.Context,
    repo: Repo,
    ref: Ref = "default",
    where: _Where = None,
    rows: _Rows = None,
    message: Message = None,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Take some rows out of every split."""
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
    """Count the rows that moved between each pair of splits."""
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
    """Commit a new version equal to an old one."""
    _show(open_repository(repo, storage_option).manifest(ref).revert(message), as_json)


@_command("order", "--split train --epoch 3 --out order.npy")
def _order(
    repo: Repo,
    ref: Ref = "default",
    split: Annotated[str, Option("--split", metavar="SPLIT", help="The split.")] = "train",
    epoch: Annotated[int, Option(metavar="N", help="Counted from 0.")] = 0,
    out: Annotated[str | None, Option(metavar="FILE.npy", help="Save there. Default: print a row a line.")] = None,
    force: Force = False,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Give an epoch's permutation of a split's rows."""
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
