"""Implements ``--field 'x=*'`` for files of arrays: puts their 1-D variables side by side, like a table's columns.

The typical case is a NetCDF file with a variable for each sensor. ``prepare`` calls it before the guess. In a file
whose variables are not such columns, ``*`` stays an ordinary pattern, and each variable that it matches gives rows of
its own.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.casting import Cast
from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.guess.suggestions import Suggestion, offer
from zarrloader.ingestion.patterns import Pattern, match_below, outline
from zarrloader.ingestion.plan.matches import FieldOption, parse_field_options
from zarrloader.ingestion.recipe import MAIN
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.dense import shared_reader
from zarrloader.sources.dimensions import Dimension
from zarrloader.sources.encoding import CfEncoding
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Access, Data, RowReader, Variable, read_dense
from zarrloader.store.store import Store
from zarrloader.tables.features import MATRIX_FIELD, OTHER_NUMBERS, is_a_feature
from zarrloader.text import listing, plural

_EXACT = Cast(advice=" exactly, which the matrix's columns share. Give it a field of its own with --field.")
_EVERY_KEY = "{_}"


class WithStarMatrices(NamedTuple):
    inventory: Inventory
    notices: list[str]


def add_star_matrices(inventory: Inventory, request: IngestRequest, base: Store | None) -> WithStarMatrices:
    """Give each file whose variables are columns one more variable, which is named ``*`` and is their matrix."""
    fields = request.recipe.fields
    if inventory.of_tables or not any(OTHER_NUMBERS in where for where in fields.values()):
        return WithStarMatrices(inventory, [])
    options = parse_field_options(fields, inventory)
    named = {option.variable for option in options if isinstance(option.variable, str)}
    patterns = [option for option in options if isinstance(option.variable, Pattern)]
    stars = [option for option in options if _text_of(option) == OTHER_NUMBERS]
    for option in patterns:
        if _text_of(option).endswith(f"/{OTHER_NUMBERS}"):
            _refuse_columns_in_groups(option, inventory)
    # Beside another pattern, as in x=* and y=labels/*, the star is a placeholder that pairs variables.
    if not stars or any(option not in stars for option in patterns):
        return WithStarMatrices(inventory, [])

    files = list({file.source.url: file for star in stars for file in _files_of(star, inventory)}.values())
    matched = [[each for each in file.contents.variables if _is_matched(each, named)] for file in files]
    if not any(matched):
        return WithStarMatrices(inventory, [])
    if any(variable.dimensions for variables in matched for variable in variables):
        columns = [_columns_by_dimension(*pair, stars[0]) for pair in zip(files, matched)]
    else:
        columns = _columns_by_length(matched, stars[0], request, base)

    changed = {file.source.url: _with_matrix(file, own, request) for file, own in zip(files, columns) if own}
    inventory = replace(inventory, files=tuple(changed.get(file.source.url, file) for file in inventory.files))
    return WithStarMatrices(inventory, list(_describe(matched[0], columns[0])) if base is None else [])


def _text_of(option: FieldOption) -> str:
    return option.variable.text if isinstance(option.variable, Pattern) else option.variable or ""


def _files_of(option: FieldOption, inventory: Inventory) -> Iterator[SourceFile]:
    for file in inventory.files:
        fits = option.files is None or match_below(option.files, file.source.name, inventory.anchors)
        if fits and not file.contents.table:
            yield file


def _is_matched(variable: Variable, named: Collection[str]) -> bool:
    return variable.role != "hidden" and "/" not in variable.name and variable.name not in named


def _holds_plain_numbers(variable: Variable) -> bool:
    data, encoding = variable.data, variable.encoding
    if variable.is_coordinate or variable.auxiliary or (encoding and encoding.is_time):
        return False
    return bool(data.shape) and data.dtype.kind in "biuf" and data.nonzeros is None and data.elements is None


def _axis_of(variable: Variable) -> int:
    return variable.axis or 0


def _is_a_column(variable: Variable) -> bool:
    """Whether it has one value for each sample, as temp(time, station) has in a file with one station."""
    return all(length == 1 for axis, length in enumerate(variable.data.shape) if axis != _axis_of(variable))


def _columns_by_dimension(file: SourceFile, matched: Sequence[Variable], star: FieldOption) -> list[Variable]:
    """Return the variables that have one number for each sample along the same dimension.

    The list is empty if nothing says that the variables describe the same samples.
    """
    numbers = [variable for variable in matched if variable.dimensions and _holds_plain_numbers(variable)]
    with_samples = [variable for variable in numbers if variable.axis is not None]
    candidates = with_samples or numbers
    along = {variable.dimensions[_axis_of(variable)].name for variable in candidates}
    columns = [variable for variable in candidates if _is_a_column(variable)]
    if len(along) == 1 and columns and (with_samples or columns == candidates):
        return columns
    if not with_samples or len(along) == len(candidates) > 1:
        return []
    described = (f"{v.name}({', '.join(each.name for each in v.dimensions)})" for v in candidates)
    raise SourceError(
        f"In --field {star.field}, '*' stands for variables with one number for each sample, along one dimension, "
        f"and {file.source.url} has {listing(described, 4)}. Leave out --field to get a field for each, or name "
        f"them, as in --field {star.field}={candidates[0].name}."
    )


def _columns_by_length(
    matched: Sequence[list[Variable]], star: FieldOption, request: IngestRequest, base: Store | None
) -> list[list[Variable]]:
    """Return each file's columns, for files without named dimensions.

    Vectors of one length could as well be a sample each, so the user must say which by giving ``--sample-axis``.
    """
    numbers = [[variable for variable in variables if _holds_plain_numbers(variable)] for variables in matched]
    as_keys: list[list[Variable]] = [[] for _ in matched]
    shapes = [{variable.data.shape for variable in variables} for variables in numbers]
    if not all(len(own) == 1 and len(min(own)) == 1 for own in shapes):
        return as_keys
    if base is not None:
        return numbers if star.field in base.fields and base.features(star.field) is not None else as_keys
    everywhere = set.intersection(*({variable.name for variable in variables} for variables in numbers))
    if len(set(map(outline, everywhere))) < 2:  # such as part_1 and part_2
        return as_keys
    axes, fields = request.recipe.axes, request.recipe.fields
    key = MAIN if star.field == next(iter(fields)) and star.field not in axes else star.field
    if key in axes:
        return as_keys if axes[key] is None else numbers

    as_pattern = {**fields, star.field: _EVERY_KEY.join(fields[star.field].rsplit(OTHER_NUMBERS, 1))}
    suggestions = [
        Suggestion("side by side, as a table's columns", request.with_recipe(axes={**axes, key: 0})),
        Suggestion("each as one sample", request.with_recipe(axes={**axes, key: None})),
        Suggestion("end to end", request.with_recipe(fields=as_pattern, axes={**axes, key: 0})),
    ]
    names = listing((variable.name for variable in numbers[0]), 4)
    raise SourceError(offer(f"'*' stands for {names}, which are vectors of one length. Take them:", suggestions, False))


def _refuse_columns_in_groups(option: FieldOption, inventory: Inventory) -> None:
    """Stop if ``group/*`` matches columns of the same samples, whose rows would be put end to end."""
    assert isinstance(option.variable, Pattern)
    for file in _files_of(option, inventory):
        seen: dict[tuple[str, str], Variable] = {}
        for variable in file.contents.variables:
            if not variable.dimensions or variable.axis is None or not _holds_plain_numbers(variable):
                continue
            if option.variable.match(variable.name) is None:
                continue
            group, along = variable.name.rpartition("/")[0], variable.dimensions[variable.axis].name
            if (other := seen.setdefault((group, along), variable)) is not variable:
                prefix = option.variable.text.removesuffix(OTHER_NUMBERS)
                raise SourceError(
                    f"{file.source.url}: {other.name} and {variable.name} both run along {along}, and "
                    f"{option.variable.text} would put their rows end to end. Give each a --field of its own, "
                    f"or write {prefix}{_EVERY_KEY} if that is what you want."
                )


def _with_matrix(file: SourceFile, columns: Sequence[Variable], request: IngestRequest) -> SourceFile:
    # A field has one record of what its numbers stand for, so its columns cannot each keep a scale or a fill value.
    if packed := [each.name for each in columns if each.encoding and each.encoding.packing_key()]:
        raise SourceError(
            f"{file.source.url} declares a scale or a fill value for {listing(packed, 4)}, which '*' would put in "
            f"one matrix. Decode them:\n    {request.with_recipe(decode=True).command()}"
        )
    first = columns[0]
    units = sorted(f"{each.encoding.units} ({each.name})" for each in columns if each.encoding and each.encoding.units)
    matrix = Variable(
        OTHER_NUMBERS,
        _SideBySide(columns),
        field=MATRIX_FIELD,
        axis=0,
        features=tuple(each.name for each in columns),
        note=" ".join(each.note for each in columns if each.note) or None,
        dimensions=(first.dimensions[_axis_of(first)], Dimension(OTHER_NUMBERS)) if first.dimensions else (),
        encoding=CfEncoding.of({"units": ", ".join(units)}),
        parts=tuple(part for each in columns for part in each.parts),
        unwritten=next((each.unwritten for each in columns if each.unwritten), None),
    )
    if len({each.data.shape[_axis_of(each)] for each in columns}) > 1:
        raise SourceError(f"{file.source.url}: {listing(matrix.features or (), 4)} differ in length. Correct the file.")
    return file._replace(contents=replace(file.contents, variables=[*file.contents.variables, matrix]))


def _describe(matched: Sequence[Variable], columns: Sequence[Variable]) -> Iterator[str]:
    names = [variable.name for variable in columns]
    if not names:
        if len(keys := [variable.name for variable in matched if not variable.is_coordinate]) > 1:
            yield f"'*' stands for {plural(len(keys), 'variable')} ({listing(keys, 3)}), each with rows of its own."
        return
    yield f"'*' stands for {plural(len(names), 'variable')} ({listing(names, 3)}), side by side."
    if left_out := [variable.name for variable in matched if variable.name not in names]:
        yield f"'*' leaves out coordinates, and what is not one plain number for each sample: {listing(left_out, 8)}."
    if odd := [name for name in names if not is_a_feature(name) or name.lower() == "time"]:
        yield f"'*' includes {listing(odd, 4)}. If that is not a feature, give it a field of its own."


class _SideBySide(Data):
    """Several columns seen as one matrix of samples x variables."""

    def __init__(self, columns: Sequence[Variable]) -> None:
        self._names = [each.name for each in columns]
        self._parts = [(each.data, _axis_of(each)) for each in columns]
        self.shape = (math.prod(columns[0].data.shape), len(columns))
        self.dtype = np.result_type(*{each.data.dtype for each in columns})

    @property
    def holds_lock(self) -> bool:
        return any(data.holds_lock for data, _ in self._parts)

    def access(self, axis: int, remote: bool) -> Access:
        return Access.WHOLE if axis else max(data.access(along, remote) for data, along in self._parts)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        readers = [shared_reader(file, data, along) for data, along in self._parts]

        def column(number: int, start: int, stop: int) -> Array:
            values = read_dense(readers[number], start, stop).reshape(-1)
            return _EXACT.apply(values, self.dtype, f"{file.source.url}: in {self._names[number]}")

        if axis:
            return lambda start, stop: column(start, 0, self.shape[0])[np.newaxis]
        return lambda start, stop: np.stack([column(number, start, stop) for number in range(len(readers))], axis=1)
