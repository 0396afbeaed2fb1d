"""The commands that take data in: ``inspect`` and ``ingest``, which have the same options, and ``add-fields``."""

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
_Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The encoding of a text table that is not UTF-8, such as gbk or cp1251.")
]
#: The options that are passed on to the Python call unchanged.
_READING_OPTIONS = ("path_fields", "labels", "decode", "features", "raw", "ignore", "on_error")
_TABLE_OPTIONS = ("encoding", "header", "footer", "missing", "decimal")
_WRITING_OPTIONS = ("codec", "layout", "shuffle", "seed", "append", "overwrite", "force")
_RUNNING_OPTIONS = ("memory", "workers", "scheduler")


def register(app: typer.Typer) -> None:
    app.command(
        "inspect",
        help="Show what files hold, and what an ingest would make of them.\n\nThis takes the same options as "
        "ingest, and writes nothing. It lists the variables in the files, the fields that they would "
        "become, and the reason for each guess.",
        epilog=examples("zarrloader inspect data/", "zarrloader inspect scan.mat --sample-axis 3"),
    )(_inspect_or_ingest)
    app.command(
        "ingest",
        help="Read files into a repository that is fast to train on.\n\nWithout options, ingest works "
        "out the fields from the files' names, folders and shapes. Where it cannot tell, it stops and "
        "says which option to pass. Running the same command again changes nothing, and after a crash it "
        "resumes.",
        epilog=examples(
            "zarrloader ingest data/ --to data.zarr",
            "zarrloader ingest a.npy --to r --field 'x=0[:, :80]' --field 'y=0[:, 80]'",
            "zarrloader ingest d --to r --field 'x=in/{id}.npy' --field 'y=gt/{id}.npy'",
            "zarrloader ingest gs://bucket/raw --to gs://bucket/data.zarr --shuffle",
        ),
    )(_inspect_or_ingest)
    app.command(
        "add-fields",
        epilog=examples(
            "zarrloader add-fields data.zarr predictions.csv", "zarrloader add-fields data.zarr fixes.csv --replace"
        ),
    )(_add_fields)


def _add_fields(
    repo: Repo,
    table: Annotated[
        str,
        typer.Argument(
            metavar="TABLE",
            help="The table with the new columns. It names its rows in a column _row, by an identifier that a "
            "stored field has too, or by their source files.",
        ),
    ],
    replace: Annotated[
        bool, Option("--replace", help="Allow a column to change the values of a field that exists already.")
    ] = False,
    encoding: _Encoding = None,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Add the columns of a table as new fields.

    Only the new fields are written. Every manifest gets a new version with the same splits and order. A row that the
    table does not name gets missing values.
    """
    info = open_repository(repo, storage_option).add_fields(table, replace=replace, encoding=encoding).info()
    return output.emit_json(info) if as_json else output.show_info(info)


def _inspect_or_ingest(
    context: typer.Context,
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE...",
            help="The files, folders or globs to read, as paths or URLs. Archives, Zarr stores and other "
            "repositories are read too.",
        ),
    ],
    to: Annotated[
        str | None,
        Option(
            metavar="REPO",
            help="The repository to make or append to: a path, or a gs:// or s3:// URL. ingest requires it.",
        ),
    ] = None,
    field: Annotated[
        _Repeated,
        Option(
            metavar="NAME=WHERE",
            help="Name a field, and say where its values are. WHERE is VARIABLE, FILES or FILES::VARIABLE, and may "
            "end in an index such as [:, :80]. A {placeholder} in FILES pairs the files of different fields. "
            "A list such as a,b puts columns side by side, or stacks variables as channels. * stands for a "
            "table's other columns of numbers. Repeat the option for each field. By default, every variable "
            "with an entry for each sample is taken.",
        ),
    ] = None,
    sample_axis: Annotated[
        _Repeated,
        Option(
            metavar="N|none|0,1",
            help="The axis of the first field that runs over the samples. With none, each file is one sample. With "
            "two axes such as 0,1, the first runs over trajectories and the second over their steps. FIELD=N "
            "sets the axis of another field, and may be repeated. By default, the axis is guessed.",
        ),
    ] = None,
    dtype: Annotated[
        _Repeated,
        Option(
            metavar="FIELD=DTYPE",
            help="Store a field as another type. DTYPE is a NumPy type, or category, text, ragged, multihot, bytes "
            "or audio. For images it is rgb, grey, unturned, pixels, hyperstack or array. The FIELD * stands "
            "for all float fields. A value that would overflow, or a fraction in an integer field, is "
            "refused. Repeat the option for each field.",
        ),
    ] = None,
    path_fields: Annotated[
        str | None,
        Option(
            metavar="split/label",
            help="Make fields of the names of the last folder levels. _ skips a level, and none makes no such "
            "fields. By default, the folders' meanings are guessed.",
        ),
    ] = None,
    labels: Annotated[
        _Repeated,
        Option(
            metavar="TABLE.csv",
            help="A table of labels, whose columns are joined to the samples by file name or identifier, or a list "
            "of the names in one split. Repeat the option, or give a glob, for several.",
        ),
    ] = None,
    encoding: _Encoding = None,
    header: Annotated[
        str | None,
        Option(
            metavar="N|none",
            help="How many lines of each text table come before its first row. none means that the first line is a "
            "row. By default, ingest finds this out.",
        ),
    ] = None,
    footer: Annotated[
        int | None,
        Option(
            metavar="N",
            help="How many lines of each text table come after its last row. By default, ingest finds this out.",
        ),
    ] = None,
    missing: Annotated[
        _Repeated,
        Option(
            metavar="TEXT",
            help="A text or number, such as ? or -200, that stands for a missing value in tables. Repeat the "
            "option for several.",
        ),
    ] = None,
    decimal: Annotated[
        str | None,
        Option(
            metavar="point|comma",
            help="The decimal mark of text tables, for numbers such as 1,234 that could have either.",
        ),
    ] = None,
    decode: Annotated[
        bool | None,
        Option(
            "--decode/--no-decode",
            help="Whether to apply the scales, offsets, fill values and time units that NetCDF and similar files "
            "declare. By default they are applied, and an append does what the first ingest did.",
        ),
    ] = None,
    features: Annotated[
        str | None,
        Option(
            metavar="common|all",
            help="What to keep if the files differ in their feature names, such as genes. common keeps those that "
            "every file has. all keeps every feature, with zero or NaN where a file lacks one.",
        ),
    ] = None,
    raw: Annotated[
        str | None,
        Option(
            metavar="DTYPE[,N...]",
            help="Read files of bare numbers without a header. Give their type and the shape of one sample, as in "
            "float32,28,28.",
        ),
    ] = None,
    ignore: Annotated[
        _Repeated,
        Option(
            metavar="GLOB",
            help="Leave out the files or folders that match, in this ingest and in later appends. Repeat the "
            "option for several.",
        ),
    ] = None,
    codec: Annotated[
        str,
        Option(
            metavar="auto|none|lz4|zstd",
            help="How the values are compressed. auto tries some rows of each field, and puts loading speed first.",
        ),
    ] = "auto",
    layout: Annotated[
        str,
        Option(
            metavar="auto|dense|sparse",
            help="Whether 2-D fields are stored with or without their zeros. auto chooses for each field.",
        ),
    ] = "auto",
    shuffle: Annotated[
        bool, Option("--shuffle", help="Store the rows in a random order, within each split that the sources declare.")
    ] = False,
    seed: Annotated[int, Option(metavar="N", help="The seed of --shuffle.")] = 0,
    append: Annotated[
        bool,
        Option("--append", help="Add the rows that the repository lacks. The repository is made if it does not exist."),
    ] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the repository and its manifests, if it exists.")
    ] = False,
    force: Annotated[
        bool,
        Option(
            "--force",
            help="Take files that repeat the rows of others. With --overwrite, also replace a repository that has "
            "added fields, edited manifests or erased rows.",
        ),
    ] = False,
    on_error: Annotated[
        str,
        Option(
            metavar="stop|skip",
            help="Whether a damaged or unreadable file stops the ingest, or is left out. info lists the files that "
            "were left out.",
        ),
    ] = "stop",
    memory: Annotated[str, Option(metavar="SIZE", help="The memory that all workers may use together.")] = "2GB",
    workers: Annotated[
        int | None, Option(metavar="N", help="How many workers read and write. By default there is one for each core.")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="The address of a Dask scheduler, whose cluster then does the work.")
    ] = None,
    storage_option: StorageOptions = None,
    as_json: Json = False,
) -> None:
    options: dict[str, Any] = {
        name: context.params[name] for name in _READING_OPTIONS + _TABLE_OPTIONS + _WRITING_OPTIONS + _RUNNING_OPTIONS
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
    """Put ``default=`` before an item that has no name of its own."""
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
