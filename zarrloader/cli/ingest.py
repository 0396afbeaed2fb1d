"""Commands that take data in: ``inspect`` and ``ingest``, which have the same options, and ``add-fields``."""

import time
from typing import Annotated, Any

import typer
from typer import Option

import zarrloader
from zarrloader.cli import output
from zarrloader.cli.common import Json, Repo, StorageOptions, examples, open_repository, pairs, storage_options
from zarrloader.errors import SourceError, UsageError
from zarrloader.text import format_shape, format_size, listing, plural, printable_lines
from zarrloader.views import Table

_Repeated = list[str] | None
#: The options that the Python call takes as they are.
_READING_OPTIONS = (
    "path_fields",
    "labels",
    "encoding",
    "header",
    "footer",
    "missing",
    "decode",
    "features",
    "raw",
    "ignore",
    "on_error",
)
_WRITING_OPTIONS = ("codec", "layout", "shuffle", "seed", "append", "overwrite", "force")
_RUNNING_OPTIONS = ("memory", "workers", "scheduler")


def register(app: typer.Typer) -> None:
    app.command(
        "inspect",
        help="Show what files hold and what an ingest would do. Writes nothing.",
        epilog=examples("zarrloader inspect data/", "zarrloader inspect scan.mat --sample-axis 3"),
    )(_command)
    app.command(
        "ingest",
        help="Ingest files into a repository. After a crash, run it again to resume.",
        epilog=examples(
            "zarrloader ingest data/ --to data.zarr",
            "zarrloader ingest a.npy --to r --field 'x=0[:, :80]' --field 'y=0[:, 80]'",
            "zarrloader ingest d --to r --field 'x=in/{id}.npy' --field 'y=gt/{id}.npy'",
            "zarrloader ingest gs://bucket/raw --to gs://bucket/data.zarr --shuffle",
        ),
    )(_command)
    app.command(
        "add-fields",
        epilog=examples(
            "zarrloader add-fields data.zarr predictions.csv", "zarrloader add-fields data.zarr fixes.csv --replace"
        ),
    )(_add_fields)


def _add_fields(
    repo: Repo,
    table: Annotated[str, typer.Argument(metavar="TABLE", help="Names rows by _row, an identifier or their file.")],
    replace: Annotated[bool, Option("--replace", help="Let columns change the values of stored fields.")] = False,
    encoding: Annotated[str | None, Option(metavar="NAME", help="Of a text table that is not UTF-8.")] = None,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Add a table's columns as fields. Splits and order stay."""
    info = open_repository(repo, storage_option).add_fields(table, replace=replace, encoding=encoding).info()
    return output.emit_json(info) if as_json else output.show_info(info)


def _command(
    context: typer.Context,
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Files, folders, globs or repositories.")],
    to: Annotated[str | None, Option(metavar="REPO", help="The repository to make.")] = None,
    field: Annotated[
        _Repeated,
        Option(
            metavar="NAME=WHERE",
            help="VARIABLE, FILES or FILES::VARIABLE, with {placeholders}; a,b stacks; * is all columns of numbers.",
        ),
    ] = None,
    sample_axis: Annotated[
        _Repeated,
        Option(
            metavar="N|none|0,1",
            help="Of the first field; none: each file is one sample; 0,1: trajectory, step. FIELD=N sets another's.",
        ),
    ] = None,
    dtype: Annotated[
        _Repeated,
        Option(
            metavar="FIELD=DTYPE",
            help="Cast (* is all floats); or ragged, multihot, bytes, audio, or for images rgb, grey, pixels or array.",
        ),
    ] = None,
    path_fields: Annotated[
        str | None, Option(metavar="split/label", help="Names for the folder levels; _ skips one, none all.")
    ] = None,
    labels: Annotated[
        _Repeated,
        Option(metavar="TABLE.csv", help="Columns joined by name, or a list of a split. Several, or a glob."),
    ] = None,
    encoding: Annotated[str | None, Option(metavar="NAME", help="Of a text table that is not UTF-8.")] = None,
    header: Annotated[str | None, Option(metavar="N|none", help="Lines of a text table before its rows.")] = None,
    footer: Annotated[int | None, Option(metavar="N", help="Lines of a text table after its rows.")] = None,
    missing: Annotated[_Repeated, Option(metavar="TEXT", help="A further spelling of missing, such as ?.")] = None,
    decode: Annotated[
        bool | None,
        Option("--decode/--no-decode", help="Apply CF scales, fill values and time units, as by default."),
    ] = None,
    features: Annotated[
        str | None, Option(metavar="common|all", help="Which to keep where files differ in their feature names.")
    ] = None,
    raw: Annotated[
        str | None, Option(metavar="DTYPE[,N...]", help="For headerless files: the type and shape of a sample.")
    ] = None,
    ignore: Annotated[
        _Repeated, Option(metavar="GLOB", help="Files or folders to leave out, also in later appends.")
    ] = None,
    codec: Annotated[str, Option(metavar="auto|none|lz4|zstd", help="The compressor.")] = "auto",
    layout: Annotated[str, Option(metavar="auto|dense|sparse", help="How to store 2-D fields.")] = "auto",
    shuffle: Annotated[bool, Option("--shuffle", help="Store the rows in random order.")] = False,
    seed: Annotated[int, Option(metavar="N", help="For --shuffle.")] = 0,
    append: Annotated[bool, Option("--append", help="Add the rows that the repository lacks.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the repository and its manifests.")] = False,
    force: Annotated[
        bool, Option("--force", help="Take files that repeat others; overwrite added fields and edits.")
    ] = False,
    on_error: Annotated[str, Option(metavar="stop|skip", help="What to do about a damaged file.")] = "stop",
    memory: Annotated[str, Option(metavar="SIZE", help="For all workers together.")] = "2GB",
    workers: Annotated[int | None, Option(metavar="N", help="Default: one for each core.")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    options: dict[str, Any] = {
        name: context.params[name] for name in _READING_OPTIONS + _WRITING_OPTIONS + _RUNNING_OPTIONS
    }
    options |= {
        "fields": pairs([_with_name(item, item) for item in field or ()], "--field", "NAME=WHERE"),
        "sample_axis": dict(_with_name(item, "").rsplit("=", 1) for item in sample_axis or ()),
        "dtype": pairs(dtype, "--dtype", "FIELD=DTYPE"),
        "storage_options": storage_options(storage_option),
    }
    if context.info_name == "inspect":
        return _show_inspection(zarrloader.inspect(sources, to or "REPO", **options), as_json)
    if to is None:
        raise UsageError("Say where the repository goes, as in: --to data.zarr")
    start = time.perf_counter()
    info = zarrloader.ingest(sources, to, **options).info()
    info["seconds"] = round(time.perf_counter() - start, 2)
    if as_json:
        return output.emit_json(info)
    output.show_info(info)
    output.say(f"done in {info['seconds']:.1f} s")
    shown = info["path"] if "://" in to else to
    is_undivided = list(info["manifests"]["default"]["splits"]) == ["all"]
    if is_undivided and info["fields"].get("split", {}).get("dtype") == "category":
        output.next_step("split", shown, "--by", "split")
    elif is_undivided:
        split = ("split", shown, "--ratios", "train=0.8,test=0.1,eval=0.1")
        output.next_step(*split)
        if not shuffle and any(map(_holds_dates, info["fields"].values())):
            output.next_step(*split, "--ordered", lead="  or, for a time series (add --group FIELD for several)")
    else:
        output.next_step("report", shown, "--out", "report.html")


def _holds_dates(field: dict[str, Any]) -> bool:
    return field["dtype"].startswith("datetime64") and not field["shape"]


def _with_name(item: str, default: str) -> str:
    return item if "=" in item else f"{default}={item}"


def _show_inspection(found: dict[str, Any], as_json: bool) -> None:
    if as_json:
        output.emit_json(found)
    else:
        _show_variables(found)
        if found["fields"]:
            _show_plan(found)
        for why in found["reasons"]:
            output.say("guess ({confidence}): {about}: {answer}, because {because}".format(**why))
        for name, reason in (found["skipped"] | found["damaged"]).items():
            output.say(f"skip {name}: {reason}")
        for line in found["notices"]:
            print(f"note: {printable_lines(line)}")
    if found["problem"]:
        raise SourceError(found["problem"])


def _show_variables(found: dict[str, Any]) -> None:
    size = format_size(found["source_bytes"])
    formats = listing(f"{count:,} {name}" for name, count in found["formats"].items())
    output.say(f"{plural(found['files'], 'file')} ({formats}), {size}, in {found['root']}")
    output.say()
    rows, variables = [], {variable["name"]: variable for variable in found["variables"]}
    for name, (first, *_) in output.alike(variables, "shape", "varies", "dtype", "sparse", "files"):
        shape = format_shape(tuple(first["shape"]))
        if first["varies"]:
            shape += " (varies)"
        dtype = f"{first['dtype']}, sparse" if first["sparse"] else first["dtype"]
        rows.append([name, shape, dtype, f"{first['files']:,}"])
    output.show_table(Table(["variable", "shape", "type", "files"], rows))


def _show_plan(found: dict[str, Any]) -> None:
    rows = []
    for name, run in output.alike(found["fields"], "shape", "dtype", "layout"):
        f, size = run[0], format_size(sum(field["estimated_bytes"] for field in run))
        origin = "..".join(dict.fromkeys([f["from"], run[-1]["from"]]))
        rows.append([name, origin, format_shape(tuple(f["shape"])), f["dtype"], f["layout"], size])
    output.say()
    output.show_table(Table(["field", "from", "sample", "type", "layout", "estimate"], rows))
    output.say()
    size = format_size(found["estimated_bytes"])
    output.say(f"An ingest would store {plural(found['rows'], 'row')} in about {size}.")
