"""The command ``export``."""

from typing import Annotated

import typer
from typer import Argument, Option

from zarrloader.cli import output
from zarrloader.cli.common import Json, Repo, StorageOptions, examples, open_repository


def register(app: typer.Typer) -> None:
    lines = (
        "zarrloader export data.zarr test.parquet --split test --field id,score",
        "zarrloader export data.zarr 'out/{id}.nii.gz' --field prediction",
    )
    app.command("export", epilog=examples(*lines))(_export)


def _export(
    repo: Repo,
    path: Annotated[str, Argument(metavar="PATH", help="A file, or with {FIELD} in it, a file for each row.")],
    split: Annotated[str | None, Option("--split", metavar="SPLIT", help="Default: the rows of every split.")] = None,
    field: Annotated[
        list[str] | None,
        Option("--field", "--fields", metavar="NAME[,NAME...]", help="Repeatable. Default: all fields."),
    ] = None,
    manifest: Annotated[str, Option(metavar="REF", help="NAME, NAME@VERSION, NAME@ID or FILE.json.")] = "default",
    force: Annotated[bool, Option("--force", help="Replace a file that is not an unchanged export.")] = False,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Write fields to .parquet, .csv, .npy, .npz, .h5ad, .nc, .nii or .nii.gz."""
    from zarrloader.storage.locations import public  # here, so that --help stays quick

    repository = open_repository(repo, storage_option)
    names = [name for each in field or () for name in ([each] if each in repository.fields else each.split(","))]
    repository.export(path, split, names if field else None, manifest, force)
    shown = public(path)
    if as_json:
        return output.emit_json({"out": shown})
    output.say(f"wrote {shown}")
