"""The arguments and options that many commands take, and the functions that parse them."""

from __future__ import annotations

import inspect
import json
import logging
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Annotated, Any

import typer

import zarrloader
from zarrloader.errors import UsageError
from zarrloader.text import LOGGER

if TYPE_CHECKING:
    from zarrloader.repository import Repository

Repo = Annotated[str, typer.Argument(metavar="REPO", help="The repository: a path, or a gs:// or s3:// URL.")]
Ref = Annotated[
    str,
    typer.Argument(
        metavar="[REF]",
        help="The manifest: NAME for its latest version, NAME@VERSION, NAME@ID, or an exported FILE.json.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Let --out replace a file that zarrloader did not write.")]
Message = Annotated[
    str | None, typer.Option("--message", "-m", help="The reason for the change, which the manifest's log shows.")
]
Where = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CONDITION",
        help="Choose the rows that meet a condition: FIELD=VALUE[,VALUE...], or the same with !=, <, <=, > or "
        ">=. If the option is repeated, a row must meet all the conditions.",
    ),
]
Rows = Annotated[
    str | None,
    typer.Option(metavar="10-19,40", help="Choose rows by their numbers. A range includes both of its ends."),
]
StorageOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option",
        metavar="KEY=VALUE",
        help="A setting for the bucket's file system, such as anon=true. It is passed to fsspec. Repeat the "
        "option for several.",
    ),
]


def be_quiet(asked: bool) -> None:
    if asked:
        LOGGER.setLevel(logging.ERROR)


Quiet = Annotated[bool, typer.Option("--quiet", "-q", callback=be_quiet, help="Print only results and errors.")]


class _App(typer.Typer):
    """A Typer app in which every command takes ``--quiet``."""

    def command(self, *arguments: Any, **settings: Any) -> Any:
        register = super().command(*arguments, **settings)
        return lambda function: register(_with_quiet(function))


def _with_quiet(function: Callable[..., None]) -> Callable[..., None]:
    """Add ``--quiet`` to a command's signature, from which Typer reads the options. Its callback does the work."""

    def command(quiet: bool, **options: Any) -> None:
        function(**options)

    signature = inspect.signature(function, eval_str=True)
    quiet = inspect.Parameter("quiet", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Quiet)
    parameters = [*signature.parameters.values(), quiet]
    vars(command)["__signature__"] = signature.replace(parameters=parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = function.__doc__
    return command


def examples(*lines: str) -> str:
    """Format example commands for the end of a help text. The ``\\b`` keeps Click from wrapping them."""
    return "\b\n" + "\n".join([f"Example{'s' * (len(lines) > 1)}:", *(f"  {line}" for line in lines)])


def new_app(summary: str, *lines: str, completion: bool = False) -> typer.Typer:
    # Plain help, because markup would eat the brackets in examples; plain tracebacks, because the
    # pretty ones show local variables, credentials among them.
    return _App(
        help=summary,
        epilog=examples(*lines),
        no_args_is_help=True,
        add_completion=completion,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def pairs(items: list[str] | None, option: str, form: str) -> dict[str, str]:
    """Parse the KEY=VALUE items of a repeated option. ``form`` shows the expected form in the error."""
    found: dict[str, str] = {}
    for item in items or ():
        key, mark, value = item.partition("=")
        if not (key and mark):
            raise UsageError(f"{option} takes {form}, with an equals sign.")
        if key in found:
            raise UsageError(f"{option} is given twice for {key!r}. Give it once.")
        found[key] = value
    return found


def field_names(items: list[str] | None, known: Container[str]) -> list[str] | None:
    """Parse an option that may be repeated, or may list fields with commas. A field's own name may have a comma too."""
    names = [name.strip() for item in items or () for name in ([item] if item in known else item.split(","))]
    return names or None


def storage_options(items: list[str] | None) -> dict[str, Any]:
    """Parse ``--storage-option``.

    Booleans, whole numbers and JSON objects get their types, but credentials stay text.
    """
    options: dict[str, Any] = pairs(items, "--storage-option", "KEY=VALUE")
    for key, value in options.items():
        if value.lower() in ("true", "false"):
            options[key] = value.lower() == "true"
        elif value.startswith("{") or (value.isdigit() and key not in ("key", "secret", "token", "project")):
            try:
                options[key] = json.loads(value)
            except ValueError:
                raise UsageError(f"--storage-option {key} is not valid JSON.") from None
    return options


def open_repository(path: str, options: list[str] | None) -> Repository:
    return zarrloader.open(path, storage_options=storage_options(options))
