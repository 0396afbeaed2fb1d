"""The ``Recipe``: the options that say how files are read, with their parsing and checking.

A store records the recipe of every ingest, with the guesses filled in, so that an append reads its files the same way.
The names of the attributes are therefore part of the stored format.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from zarrloader.errors import ReadAgain, UsageError
from zarrloader.ingestion.patterns import FILES_END, listed_parts, may_pair_files, serves_several, split_index
from zarrloader.media import CONTENTS
from zarrloader.sources.raw import parse_raw
from zarrloader.sources.registry import extensions
from zarrloader.sources.values import why_unusable
from zarrloader.storage import Location
from zarrloader.storage.locations import public
from zarrloader.tables.table import MOST_HEADER_LINES, SuggestedOptions
from zarrloader.text import one_of

#: The key in ``Recipe.axes`` and ``Recipe.folds`` for the main field. That is the first field, which counts the rows.
MAIN = ""
#: A sample axis: the axis that runs over the samples, or None if the whole array is one sample.
Axis = int | None
#: With ``--sample-axis 0,1``, two axes are folded into one axis of rows. This is a variable's axis that runs over the
#: series (such as trajectories), and its axis that runs over their steps. Either is None if the variable lacks it.
Fold = tuple[Axis, Axis]
_OneAxisOption = int | str | None | Sequence[int | str | None]
AxisOption = _OneAxisOption | Mapping[str, _OneAxisOption]
MissingOption = str | float | Iterable[str | float] | None
TEXT_TYPES = ("category", "text")
#: The ``--dtype`` of a label table's column that lists several tags in a cell.
MULTIHOT = "multihot"
#: The ``--dtype`` that lets samples differ in length, even if the first ones do not.
RAGGED = "ragged"
#: The ``--dtype`` that stores the pixels of image files, and not their encoded bytes.
ARRAY = "array"
#: Stands for every float field in ``--dtype``, as in ``--dtype '*=float32'``.
EVERY_FLOAT = "*"
_FURTHER_CHANNEL = re.compile(r"(.+) \(channel \d+\)")


@dataclass(frozen=True)
class Recipe:
    """How to read the source files. An option that is empty or None is left to be guessed."""

    #: The value of each ``--field``, by field name. Each further channel of a field has a key of its own.
    fields: Mapping[str, str] = field(default_factory=dict)
    axes: Mapping[str, Axis] = field(default_factory=dict)
    #: The fields that have two sample axes. If there are any, ``axes[MAIN]`` is 0, which is the folded axis.
    folds: Mapping[str, Fold] = field(default_factory=dict)
    dtypes: Mapping[str, str] = field(default_factory=dict)
    path_fields: tuple[str, ...] | None = None
    #: The locations of label tables and lists of names, or globs for them.
    labels: tuple[str, ...] = ()
    encoding: str | None = None
    #: Scales, fill values and time units that files declare are applied unless this is False.
    decode: bool | None = None
    features: str | None = None
    raw: str | None = None
    #: How many lines of a text table come before its first row and after its last.
    header: int | None = None
    footer: int | None = None
    missing: tuple[str, ...] = ()
    decimal: str | None = None
    #: Globs for the files that are left out.
    ignore: tuple[str, ...] = ()
    #: The attributes from here on are not options. Ingest works them out, and records them for appends. The first has
    #: the folders at which patterns start, as prefixes of the sources' names.
    anchors: tuple[str, ...] = ("",)
    #: The columns that label tables have given.
    label_columns: tuple[str, ...] = ()
    #: The splits for which the label tables had no lines, such as a test set without answers.
    unlabelled: tuple[str, ...] = ()
    #: Whether decoding takes default fill values and values outside the valid range for missing.
    masks_invalid: bool = True
    #: Whether NA is missing even in quotes or among codes, as it is in the repositories of version 0.1.0.
    na_is_missing: bool = False
    #: The integer variables in which decoding found missing values.
    with_gaps: tuple[str, ...] = ()
    #: With two sample axes, ``series`` and ``steps`` name the fields that say which series and step a row is.
    series: str | None = None
    steps: str | None = None
    #: Whether the series are numbered through all files, because the files have no coordinate for them.
    numbers_series: bool = False
    #: The folds that were inferred from the lengths of axes. The lengths in later files might be ambiguous.
    settled_folds: Mapping[str, Fold] = field(default_factory=dict)
    #: None unless the named variables lie in separate files. Then it names the files that are paired with all others.
    shared_files: tuple[str, ...] | None = None
    #: These are False in a store from before an empty label was missing, and a subtotal was refused.
    masks_empty_labels: bool = True
    refuses_subtotals: bool = True
    #: The field for the names of cells, whatever a file calls them.
    cell_names: str | None = None

    @property
    def missing_cells(self) -> tuple[str, ...]:
        """The cells that are missing in every column of a label table, besides the empty ones."""
        return (*self.missing, "NA") if self.na_is_missing else self.missing

    @property
    def pairs_files(self) -> bool:
        """Whether a row could come from several files."""
        return self.shared_files is not None or may_pair_files(self.fields)

    def serves_several(self, name: str, anchors: Collection[str]) -> bool:
        """Whether the file ``name`` may be paired with several others, so that a later append may need it again."""
        return posixpath.basename(name) in (self.shared_files or ()) or serves_several(name, self.fields, anchors)

    @property
    def channel_keys(self) -> dict[str, list[str]]:
        """For each field that stacks several channels, their keys in ``fields``. The first key is the field's name."""
        stacks: dict[str, list[str]] = {}
        for key in self.fields:
            if (found := _FURTHER_CHANNEL.fullmatch(key)) and found[1] in self.fields:
                stacks.setdefault(found[1], [found[1]]).append(key)
        return stacks

    def with_channels(self, name: str, parts: Sequence[str]) -> Recipe:
        """Replace the field ``name`` by one key for each of its channels. All of them get the field's sample axes."""
        keys = [name, *(f"{name} (channel {number + 1})" for number in range(1, len(parts)))]
        fields: dict[str, str] = {}
        for key, where in self.fields.items():
            fields |= dict(zip(keys, parts)) if key == name else {key: where}
        axes, folds = (
            {**given, **dict.fromkeys(keys, given[name])} if name in given else given
            for given in (dict[str, Any](self.axes), dict[str, Any](self.folds))
        )
        return replace(self, fields=fields, axes=axes, folds=folds)

    @property
    def written_fields(self) -> dict[str, str]:
        """``fields`` as a user writes them, with the channels of each field joined by commas."""
        fields = dict(self.fields)
        for name, keys in self.channel_keys.items():
            first, *others = (fields[key] for key in keys)
            files = first.rpartition(FILES_END)[0] + FILES_END
            if all(where.startswith(files) for where in others):
                others = [where.removeprefix(files) for where in others]
            fields[name] = ",".join([first, *others])
            for key in keys[1:]:
                del fields[key]
        return fields

    def to_record(self) -> dict[str, Any]:
        return asdict(self) | {"labels": [public(location) for location in self.labels]}

    @classmethod
    def from_record(cls, recorded: Mapping[str, Any]) -> Recipe:
        """Read a recipe that a store has recorded. A recipe without the key for a step is from before that step."""
        lists = {key: tuple(value) for key, value in recorded.items() if isinstance(value, list)}
        if "labels" not in lists:  # formats 1 and 2 have one table or none
            lists["labels"] = (recorded["labels"],) if recorded.get("labels") else ()
        folds = {
            key: {name: tuple(axes) for name, axes in recorded.get(key, {}).items()}
            for key in ("folds", "settled_folds")
        }
        steps = dict.fromkeys(("decode", "masks_invalid", "masks_empty_labels", "refuses_subtotals"), False)
        return cls(**{**steps, "na_is_missing": True, **recorded, **lists, **folds})

    def completed_by(self, earlier: Recipe) -> Recipe:
        """Return the recipe for an append: the options that were given, and those of ``earlier`` for the rest."""
        return Recipe(
            fields=self.fields or earlier.fields,
            axes=self.axes or earlier.axes,
            folds={**earlier.folds, **self.folds} if self.folds or not self.axes else {},
            settled_folds=earlier.settled_folds,
            shared_files=earlier.shared_files,
            dtypes={**earlier.dtypes, **self.dtypes},
            path_fields=earlier.path_fields if self.path_fields is None else self.path_fields,
            labels=self.labels or earlier.labels,
            label_columns=earlier.label_columns,
            unlabelled=earlier.unlabelled,
            encoding=self.encoding or earlier.encoding,
            decode=earlier.decode if self.decode is None else self.decode,
            masks_invalid=earlier.masks_invalid,
            na_is_missing=earlier.na_is_missing,
            masks_empty_labels=earlier.masks_empty_labels,
            refuses_subtotals=earlier.refuses_subtotals,
            cell_names=earlier.cell_names,
            with_gaps=earlier.with_gaps,
            features=self.features or earlier.features,
            raw=self.raw or earlier.raw,
            header=earlier.header if self.header is None else self.header,
            footer=earlier.footer if self.footer is None else self.footer,
            missing=tuple(dict.fromkeys([*earlier.missing, *self.missing])),
            decimal=self.decimal or earlier.decimal,
            ignore=tuple(dict.fromkeys([*earlier.ignore, *self.ignore])),
        )

    def amended(self, finding: ReadAgain, is_append: bool) -> Recipe:
        """Return the recipe with the correction that a reader asked for when it saw the values.

        Raise ``finding`` if the user's own options overrule the correction, or if an append would have to change a
        type.
        """
        with_gaps = tuple(dict.fromkeys([*self.with_gaps, *finding.with_gaps]))
        amended = replace(self, dtypes={**finding.dtypes, **self.dtypes}, with_gaps=with_gaps)
        if amended == self or (is_append and finding.dtypes):
            raise finding
        return amended

    def arguments(self) -> list[str]:
        """Return the command-line arguments that give this recipe."""
        words = []
        for name, where in self.written_fields.items():
            words += ["--field", f"{name}={where}"]
        for name, dtype in self.dtypes.items():
            words += ["--dtype", f"{name}={dtype}"]
        axes = {name: fold_text((axis,)) for name, axis in self.axes.items() if name != MAIN or not self.folds}
        for name, value in ({name: fold_text(each) for name, each in self.folds.items()} | axes).items():
            if not _FURTHER_CHANNEL.fullmatch(name):
                words += ["--sample-axis", value if name == MAIN else f"{name}={value}"]
        if self.path_fields is not None:
            words += ["--path-fields", "/".join(self.path_fields) or "none"]
        for location in self.labels:
            words += ["--labels", public(location)]
        plain = {"--encoding": self.encoding, "--features": self.features, "--raw": self.raw}
        for flag, text in plain.items():
            if text:
                words += [flag, public(text)]
        if self.decode is not None:
            words.append("--decode" if self.decode else "--no-decode")
        for glob in self.ignore:
            words += ["--ignore", glob]
        return words + SuggestedOptions("", self.header, self.footer, self.missing, decimal=self.decimal).arguments()


def parse_recipe(
    *,
    fields: Mapping[str, str | int | Sequence[str]] | None,
    sample_axis: AxisOption,
    dtype: Mapping[str, Any] | None,
    path_fields: str | Iterable[str] | None,
    labels: Location | Iterable[Location] | None,
    encoding: str | None,
    decode: bool | None,
    features: str | None,
    raw: str | None,
    header: int | str | None,
    footer: int | None,
    missing: MissingOption,
    decimal: str | None,
    ignore: Location | Iterable[Location] | None,
) -> Recipe:
    """Check the user's options and make a recipe of them. Raise ``UsageError`` for one that is not valid."""
    _require_mapping("fields", fields)
    texts = {
        name: ",".join(map(str, where)) if isinstance(where, list | tuple) else str(where)
        for name, where in (fields or {}).items()
    }
    for name, where in texts.items():
        if re.match(r"\w+://", where):  # the message leaves the URL out, since it may hold a signature
            raise UsageError(
                f"--field {name} is a URL. Give that as a source, and here a path from the source's folder."
            )
    if features is not None:
        one_of(features, "--features", ("common", "all"))
    if decimal is not None:
        one_of(decimal, "--decimal", ("point", "comma"))
    axes, folds = _parse_axes(sample_axis)
    recipe = Recipe(
        fields=texts,
        axes=axes,
        folds=folds,
        dtypes=parse_dtypes(dtype),
        path_fields=None if path_fields is None else _parse_levels(path_fields),
        labels=_parse_labels(labels),
        encoding=None if encoding is None else parse_encoding(encoding),
        decode=None if decode is None else bool(decode),
        features=features,
        raw=None if raw is None else parse_raw(raw).text,
        header=_parse_lines(0 if header in ("none", False) else header, "--header"),
        footer=_parse_lines(0 if footer in ("none", False) else footer, "--footer"),
        missing=_parse_missing(missing),
        decimal=decimal,
        ignore=_parse_globs(ignore),
    )
    # A list of channels is split now if each names its own files, because that decides which files are sources. Any
    # other list could be one variable's name, so ``plan.channels`` splits it once the headers are known.
    for name, where in recipe.fields.items():
        if len(parts := listed_parts(where)) > 1 and all(map(_names_files, parts)):
            recipe = recipe.with_channels(name, parts)
    return recipe


def _names_files(where: str) -> bool:
    return FILES_END in where or split_index(where)[0].lower().endswith(extensions())


def parse_dtypes(dtype: Mapping[str, Any] | None) -> dict[str, str]:
    _require_mapping("dtype", dtype)
    parsed = {name: _parse_dtype(name, value) for name, value in (dtype or {}).items()}
    if not parsed.get(EVERY_FLOAT, "float").startswith("float"):
        raise UsageError(f"--dtype '*={parsed[EVERY_FLOAT]}': * is every float field. Give a type such as float32.")
    return parsed


def _require_mapping(option: str, value: object) -> None:
    if not isinstance(value, Mapping | None):
        raise UsageError(f'{option} maps field names to values, as in {option}={{"x": ...}}.')


def fold_text(axes: Sequence[Axis]) -> str:
    return ",".join(str(axis).lower() for axis in axes)


def _parse_axes(option: AxisOption) -> tuple[dict[str, Axis], dict[str, Fold]]:
    """Sort the values of ``--sample-axis`` into single axes and pairs of axes, each by field."""
    given = option if isinstance(option, Mapping) else {MAIN: option}
    parsed = {name: _parse_axis(each) for name, each in given.items() if not (isinstance(each, str) and each == "auto")}
    axes = {name: each[0] for name, each in parsed.items() if len(each) == 1}
    folds = {name: (each[0], each[1]) for name, each in parsed.items() if len(each) == 2}
    if not folds:
        return axes, folds
    if None in folds.get(MAIN, ()) or all(None in each for each in folds.values()):
        raise UsageError("--sample-axis with a comma needs both axes of the first field, as in --sample-axis 0,1.")
    if (odd := next((name for name, axis in axes.items() if axis is not None or name == MAIN), None)) is not None:
        raise UsageError(
            f"--sample-axis gives two axes for one field, and one for {odd or 'the first'}. Give two there too: 0,1 "
            "for both, 0,none for an entry for each trajectory, or none,0 for an entry for each step."
        )
    return {MAIN: 0, **axes}, folds


def _parse_axis(axis: _OneAxisOption) -> list[Axis]:
    texts = [str(each).strip().lower() for each in (axis if isinstance(axis, list | tuple) else str(axis).split(","))]
    if not (0 < len(texts) <= 2 and all(re.fullmatch(r"none|-?\d{1,2}", text) for text in texts)):
        raise UsageError(
            f"--sample-axis cannot be {axis!r}. Give a number, or none for one sample a file, or two numbers for "
            "trajectories and their steps, as in 0,1."
        )
    return [None if text == "none" else int(text) for text in texts]


def _parse_labels(labels: Location | Iterable[Location] | None) -> tuple[str, ...]:
    if labels is None or isinstance(labels, str | os.PathLike):
        return (os.fspath(labels),) if labels else ()
    # A dict or a data frame would pass for a list of its keys.
    is_data = isinstance(labels, Mapping) or hasattr(labels, "shape") or not isinstance(labels, Iterable)
    places = [] if is_data else list(labels)
    if is_data or not all(isinstance(place, str | os.PathLike) for place in places):
        raise UsageError(
            f"labels takes the paths of tables, and was given data ({type(labels).__name__}). "
            "Save it as CSV, or give it to add_fields after the ingest."
        )
    return tuple(dict.fromkeys(os.fspath(place) for place in places))


def _parse_globs(ignore: Location | Iterable[Location] | None) -> tuple[str, ...]:
    globs = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    if ignore is not None and not all(isinstance(glob, str | os.PathLike) and str(glob).strip("./") for glob in globs):
        raise UsageError(f"--ignore cannot be {ignore!r}. Give names or globs, such as notes.csv or 'old/*.npy'.")
    return tuple(dict.fromkeys(public(str(glob)) for glob in globs if glob))


def _parse_levels(path_fields: str | Iterable[str]) -> tuple[str, ...]:
    levels = re.split("[/,]", path_fields) if isinstance(path_fields, str) else path_fields
    return tuple(level for level in levels if level not in ("", "none"))


def _parse_lines(count: int | str | None, option: str) -> int | None:
    if count is not None and not (re.fullmatch("[0-9]{1,9}", str(count)) and int(count) <= MOST_HEADER_LINES):
        raise UsageError(f"{option} cannot be {count!r}. Give a number of lines up to {MOST_HEADER_LINES:,}, or none.")
    return None if count is None else int(count)


def _parse_missing(missing: MissingOption) -> tuple[str, ...]:
    if missing is None:
        return ()
    spellings = [missing] if isinstance(missing, str) or not isinstance(missing, Iterable) else list(missing)
    if isinstance(missing, Mapping) or not all(isinstance(each, str | Real) for each in spellings):
        raise UsageError('missing applies to all columns. Give texts or numbers, as in missing=["?", -200].')
    return tuple(dict.fromkeys(str(each).strip() for each in spellings))


def parse_encoding(name: str) -> str:
    try:
        "a".encode(name)  # also refuses codecs that are not for text, such as zip
    except (LookupError, TypeError, ValueError):
        raise UsageError(f"--encoding {name} is not known. Use a name such as utf-8, gbk or cp1251.") from None
    return name


def _parse_dtype(name: str, value: Any) -> str:
    if isinstance(value, str) and value in (*TEXT_TYPES, MULTIHOT, RAGGED, ARRAY, *CONTENTS):
        return value
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype.kind not in "biufc" or why_unusable(dtype):
        others = ", ".join((*TEXT_TYPES, MULTIHOT, RAGGED, ARRAY, *CONTENTS))
        raise UsageError(f"--dtype {name}={value}: use a number type such as float32, or one of {others}.")
    return dtype.name
