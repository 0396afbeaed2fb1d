"""The command ``export``, which writes rows to a file of another format."""

from typing import Annotated

import typer
from typer import Argument, Option

from zarrloader.cli import output
from zarrloader.cli.common import Json, Repo, StorageOptions, examples, field_names, open_repository


def register(app: typer.Typer) -> None:
    lines = (
        "zarrloader export data.zarr test.parquet --split test --field id,score",
        "zarrloader export data.zarr 'out/{id}.nii.gz' --field prediction",
    )
    app.command("export", epilog=examples(*lines))(_export)


def _export(
    repo: Repo,
    path: Annotated[
        str,
        Argument(
            metavar="PATH",
            help="The file to write. With {FIELD} in the path, each row gets a file of its own, named by that field.",
        ),
    ],
    split: Annotated[
        str | None,
        Option(
            "--split",
            metavar="SPLIT",
            help="Write only the rows of this split. By default, the rows of every split are written.",
        ),
    ] = None,
    field: Annotated[
        list[str] | None,
        Option(
            "--field",
            "--fields",
            metavar="NAME[,NAME...]",
            help="The fields to write. List them with commas, or repeat the option. By default, all are written.",
        ),
    ] = None,
    manifest: Annotated[
        str,
        Option(
            metavar="REF",
            help="The manifest that defines the splits: NAME, NAME@VERSION, NAME@ID, or an exported FILE.json.",
        ),
    ] = "default",
    force: Annotated[
        bool,
        Option(
            "--force",
            help="Replace any file at PATH. Without this, only an earlier export that is unchanged is replaced.",
        ),
    ] = False,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Write fields to a file of another format.

    The ending of PATH chooses the format: .parquet, .csv, .npy, .npz, .h5ad, .nc, .nii or .nii.gz. The rows are written
    in store order.
    """
    from zarrloader.storage.locations import public  # here, so that --help stays quick

    repository = open_repository(repo, storage_option)
    repository.export(path, split, field_names(field, repository.fields), manifest, force)
    shown = public(path)
    if as_json:
        return output.emit_json({"out": shown})
    output.say(f"wrote {shown}")
