"""Interprets dimensions and CF attributes, for classic NetCDF, NetCDF4 and xarray's Zarr stores alike.

It finds each variable's encoding, its coordinates, and the axis that probably runs over samples.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from zarrloader.arrays import TEXT
from zarrloader.sources.dense import read_whole
from zarrloader.sources.dimensions import CoordinateSummary, Dimension, summarise
from zarrloader.sources.encoding import CfEncoding
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Variable

#: Longer coordinates are not read with the header, and so are not compared between files.
_MOST_COORDINATES = 1 << 20
#: The usual names of a time dimension, of a dimension of samples, of labels, and of a dimension in space.
_TIME = re.compile(r"t|(.*_)?times?(_counter|\d*)", re.IGNORECASE)
_SAMPLES = re.compile(
    r"(n_?|num_?)?(sample|example|instance|obs|observation|record|trial|epoch|batch|event|case|subject|series)"
    r"(e?s)?(_id|_index|_dim)?|n|id|index",
    re.IGNORECASE,
)
_LABEL = re.compile(r"(.*[_/])?(y|labels?|targets?|class)(_.*)?", re.IGNORECASE)
_SPACE = re.compile(
    r"(.*_)?[nr]?(lat|latitude|lon|longitude)s?(_?\d+)?|n?[xyz]c?|south_north|west_east|bottom_top"
    r"|(.*_)?p?lev(el)?s?|depth|height|altitude|pressure|isobaric.*",
    re.IGNORECASE,
)
_DEGREES = re.compile(r"degrees?_?(n|north|e|east)", re.IGNORECASE)


class DeclaredVariable(NamedTuple):
    """A variable, with the names of its dimensions and the attributes that its file gives it."""

    variable: Variable
    #: This is empty unless all its axes have names.
    dimensions: tuple[str, ...]
    attributes: Mapping[str, Any]


def interpret(
    file: OpenSource,
    declared: Sequence[DeclaredVariable],
    unlimited: Collection[str],
    labels: Mapping[str, Sequence[str]] | None = None,
) -> list[Variable]:
    """Fill in the encoding, the dimensions and the sample axis of each variable.

    ``unlimited`` names the unlimited dimensions. ``labels`` has the axis names of variables that lack ``dimensions``,
    such as those with only some named axes.
    """
    by_name, labels = {each.variable.name: each for each in declared}, labels or {}
    names = dict.fromkeys(chain(*(each.dimensions for each in declared), *labels.values()))
    dimensions = {name: _dimension(file, name, name in unlimited, by_name.get(name)) for name in names}
    of_samples = _sample_dimensions(declared)
    auxiliary = _auxiliary_coordinates(declared)
    # Only the auxiliary coordinates of a sample's own axes are compared. The others may be as long as the data.
    in_a_sample = _dimensions_in_a_sample(declared, of_samples)
    for name, each in auxiliary.items():
        dimension = dimensions[each.dimensions[0]]
        is_a_time = dimension.continues or _declare_a_time(each.attributes)
        if dimension.name in in_a_sample and not is_a_time and (summary := _summary(file, each)):
            dimensions[dimension.name] = dimension._replace(auxiliary=(*dimension.auxiliary, (_leaf(name), summary)))
    inherited = _units_of_bounds(declared)
    has_one_time = any(map(_is_one_time, declared))
    of_space = {name for name in names if _is_space(name, by_name.get(name))} - of_samples

    variables = []
    for variable, own, attributes in declared:
        if own or attributes:
            is_numeric = variable.data.dtype.kind in "iuf"
            encoding = CfEncoding.of({**inherited.get(variable.name, {}), **attributes}) if is_numeric else None
            axes = tuple(dimensions[name] for name in own)
            axis = 0 if own and own[0] in of_samples else _sample_axis(axes, unlimited)
            is_coordinate = own == (variable.name,)
            variable = replace(variable, dimensions=axes, is_coordinate=is_coordinate, encoding=encoding, axis=axis)
            if variable.name in auxiliary:
                variable = replace(variable, auxiliary=_leaf(variable.name))
            if has_one_time and axis is None and _is_a_grid(own, of_space):
                variable = replace(variable, is_time_step=True)
        if labelled := tuple(dimensions[name] for name in labels.get(variable.name, ())):
            variable = replace(variable, labelled=labelled)
        variables.append(replace(variable, path=variable.name))
    return variables


def _dimension(file: OpenSource, name: str, unlimited: bool, namesake: DeclaredVariable | None) -> Dimension:
    """Describe a dimension. ``namesake`` is the variable of the same name, which holds its coordinates."""
    continues = unlimited or bool(_TIME.fullmatch(_leaf(name)))
    if namesake is None or namesake.dimensions != (name,):
        return Dimension(name, continues)
    return Dimension(name, continues or _declare_a_time(namesake.attributes), _summary(file, namesake))


def _summary(file: OpenSource, coordinate: DeclaredVariable) -> CoordinateSummary | None:
    data = coordinate.variable.data
    if data.dtype.kind not in "iufO" or not 0 < data.shape[0] <= _MOST_COORDINATES:
        return None
    return summarise(read_whole(file, data), CfEncoding.of(coordinate.attributes))


def _auxiliary_coordinates(declared: Sequence[DeclaredVariable]) -> dict[str, DeclaredVariable]:
    """Find the vectors that label a dimension without having its name.

    They are those that the file declares as coordinates or identifiers, and texts along a dimension that has no
    coordinates of its own.
    """
    with_own = {each.dimensions for each in declared if each.dimensions == (each.variable.name,)}
    listed = {_leaf(name) for each in declared for name in str(each.attributes.get("coordinates", "")).split()}
    found = {}
    for each in declared:
        name, data = each.variable.name, each.variable.data
        is_vector = len(each.dimensions) == 1 and each.dimensions != (name,) and data.elements is None
        is_declared = _leaf(name) in listed or "cf_role" in each.attributes
        if is_vector and (is_declared or (data.dtype == TEXT and each.dimensions not in with_own)):
            found[name] = each
    return found


def _dimensions_in_a_sample(declared: Sequence[DeclaredVariable], of_samples: Collection[str]) -> set[str]:
    arrays = (each.dimensions for each in declared if len(each.dimensions) > 1)
    return {name for own in arrays for name in (own[1:] if own[0] in of_samples else own)}


def _declare_a_time(attributes: Mapping[str, Any]) -> bool:
    encoding = CfEncoding.of(attributes)
    says_so = str(attributes.get("axis")) == "T" or str(attributes.get("standard_name")) == "time"
    return says_so or (encoding is not None and encoding.is_time)


def _is_one_time(declared: DeclaredVariable) -> bool:
    """Whether a variable holds a single time, as in a file with one step of a forecast."""
    variable, _, attributes = declared
    if math.prod(variable.data.shape) != 1:
        return False
    return bool(_TIME.fullmatch(_leaf(variable.name))) or _declare_a_time(attributes)


def _is_space(dimension: str, namesake: DeclaredVariable | None) -> bool:
    attributes = namesake.attributes if namesake else {}
    says_so = str(attributes.get("axis")) in ("X", "Y", "Z") or _DEGREES.fullmatch(str(attributes.get("units")))
    return bool(says_so or _SPACE.fullmatch(_leaf(dimension)))


def _is_a_grid(dimensions: Sequence[str], of_space: Collection[str]) -> bool:
    """Whether these dimensions make one grid in space. (member, lat, lon) is several grids, perhaps the samples."""
    return sum(name in of_space for name in dimensions) > 1 and dimensions[0] in of_space


def _sample_dimensions(declared: Sequence[DeclaredVariable]) -> set[str]:
    """Find the first dimensions that count samples, going by their names or by a variable of labels along them.

    These outrank a time: in (sample, time), the time is an axis within each sample.
    """
    found = set()
    for variable, own, _ in declared:
        is_label = len(own) == 1 and own[0] != variable.name and _LABEL.fullmatch(variable.name)
        if own and (is_label or _SAMPLES.fullmatch(_leaf(own[0]))):
            found.add(own[0])
    return found


def _sample_axis(axes: Sequence[Dimension], unlimited: Collection[str]) -> int | None:
    """The axis along which files continue one another. The first axis is preferred, and then an unlimited one."""
    continuing = [axis for axis, dimension in enumerate(axes) if dimension.continues]
    if 0 in continuing:
        return 0
    growing = [axis for axis in continuing if axes[axis].name in unlimited]
    return next(iter(growing or continuing), None)


def _units_of_bounds(declared: Sequence[DeclaredVariable]) -> dict[str, dict[str, Any]]:
    """The units and calendar that each variable of bounds inherits from its coordinate, by the variable's name."""
    inherited = {}
    for variable, _, attributes in declared:
        if isinstance(bounds := attributes.get("bounds"), str):
            group = variable.name.removesuffix(_leaf(variable.name))
            inherited[group + bounds] = {key: attributes[key] for key in ("units", "calendar") if key in attributes}
    return inherited


def _leaf(path: str) -> str:
    return path.rpartition("/")[2]
