"""Finds the variables that each ``--field`` names in the sources, with the values that its placeholders take there.

``parse_field_options`` decides which part of each value names files and which names a variable, and ``find_matches``
applies the result. ``pairing`` then brings the matches of different fields together.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.patterns import (
    ANONYMOUS,
    FILES_END,
    OPTIONAL,
    Pattern,
    Values,
    compile_pattern,
    files_part,
    is_anonymous,
    match_below,
    split_index,
)
from zarrloader.ingestion.plan.groups import whole_file
from zarrloader.ingestion.plan.selection import ByExpression
from zarrloader.ingestion.plan.separate_files import file_keys
from zarrloader.sources.protocol import Variable
from zarrloader.sources.registry import extensions
from zarrloader.text import listing, natural_key

#: Two pseudo-placeholders, which pair matches but make no field. The first is the folder that a pattern starts at. The
#: second is the file itself, for a ``--field`` that names no files.
ANCHOR, FILE = "@anchor", "@file"


class NoMatchingFile(SourceError):
    """A field's pattern fits none of the files."""


@dataclass(frozen=True)
class FieldOption:
    """One ``--field``, taken apart."""

    field: str
    #: The pattern for the files. None means any file.
    files: Pattern | None
    #: The variable's name, or a pattern if that has placeholders. None means each file's only variable.
    variable: Pattern | str | None
    index: str = ""
    #: Whether some samples may lack the field.
    optional: bool = False
    #: Set if the named variables lie in separate files. It has the key that pairs each file. See ``separate_files``.
    file_keys: Mapping[str, str | None] | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the option just names a variable that every file has, so that nothing needs to be paired."""
        return self.files is None and isinstance(self.variable, str) and not self.optional and not self.file_keys

    @property
    def variable_names(self) -> tuple[str, ...]:
        """The placeholders in the variable's pattern. Anonymous ones are numbered after those of the files' pattern."""
        if not isinstance(self.variable, Pattern):
            return ()
        before = sum(map(is_anonymous, self.files.names)) if self.files else 0
        return tuple(f"{ANONYMOUS}{int(n[1:]) + before}" if is_anonymous(n) else n for n in self.variable.names)

    @property
    def keys(self) -> tuple[str, ...]:
        """The names of all the placeholders that a match has values for."""
        if self.file_keys and None in self.file_keys.values():
            return ()
        in_files = (ANCHOR, *self.files.names) if self.files else (FILE,)
        return tuple(dict.fromkeys([*in_files, *self.variable_names]))

    def spelt_with(self, values: dict[str, str]) -> str:
        """Say where the field would be found for these values of the placeholders.

        An error about a missing partner uses it.
        """
        if self.file_keys:
            return f"with {self.variable}, for the same times or under the same name"
        files = values.get(ANCHOR, "") + self.files.fill(values) if self.files else values.get(FILE)
        if not isinstance(self.variable, Pattern):
            return FILES_END.join(filter(None, [files, None if self.files else self.variable]))
        own = {name: values[key] for name, key in zip(self.variable.names, self.variable_names) if key in values}
        return FILES_END.join(filter(None, [files, self.variable.fill(own)]))


class VariableMatch(NamedTuple):
    """One variable of one file that a ``--field`` names."""

    file: SourceFile
    variable: Variable
    #: A value for each of the option's ``keys``.
    values: Values


def parse_field_options(fields: Mapping[str, str], inventory: Inventory) -> list[FieldOption]:
    """Take each ``--field`` apart. A text that could name either a variable or a file names the variable."""
    distinct = {id(contents): contents for _, contents in inventory.files}.values()
    variables = {variable.name for contents in distinct for variable in contents.variables}
    variables |= {skipped.name for contents in distinct for skipped in contents.skipped}
    options = [_resolve(name, where, variables, inventory) for name, where in fields.items()]
    options = [
        replace(option, optional=True) if where.endswith(OPTIONAL) and where not in variables else option
        for option, where in zip(options, fields.values())
    ]
    if all(option.is_plain for option in options) and not inventory.of_tables:
        found = file_keys([str(option.variable) for option in options], inventory)
        return [replace(option, file_keys=keys) for option, keys in zip(options, found)] if found else options
    named = next((option.files for option in options if option.files), None)
    first = next(_files_matching(named, inventory), None) if named else None
    # A field that names no files is looked for in the other fields' files first.
    return [
        replace(option, files=named) if option.files is None and first and _holds(first.file, option) else option
        for option in options
    ]


def _resolve(field: str, where: str, variables: set[str], inventory: Inventory) -> FieldOption:
    if where in variables:
        return FieldOption(field, None, where)
    body, index = split_index(where)
    if body in variables:
        return FieldOption(field, None, body, index)
    files, mark, variable = body.partition(FILES_END)
    if not mark:
        pattern = _variable_pattern(body)
        if isinstance(pattern, Pattern) and any(pattern.match(name) is not None for name in variables):
            return FieldOption(field, None, pattern, index)
    pattern = compile_pattern(files.removeprefix("./"))
    if next(_files_matching(pattern, inventory), None):
        if variable in variables:
            return FieldOption(field, pattern, variable, index)
        return FieldOption(field, pattern, _variable_pattern(variable) if variable else None, index)
    if where.endswith(OPTIONAL) and files_part(where):
        return FieldOption(field, pattern, None, index)  # an append may bring none of these files
    if not (pattern.names or files.lower().endswith(extensions())):
        return FieldOption(field, None, body, index)  # selecting it later reports that there is no such variable
    names = [file.source.name for file in inventory.files]
    raise NoMatchingFile(
        f"--field {field}={where} matches no file and no variable. Patterns start at the source folder, and a "
        f"placeholder matches within one level. The files are {listing(names, 4)}, "
        f"and the variables {listing(sorted(variables, key=natural_key), 4)}."
    )


def _variable_pattern(text: str) -> Pattern | str:
    pattern = compile_pattern(text.lstrip("/"))
    return pattern if pattern.names else text.replace("{{", "{").replace("}}", "}")


def _holds(file: SourceFile, option: FieldOption) -> bool:
    if isinstance(option.variable, Pattern):
        return any(option.variable.match(variable.name) is not None for variable in file.contents.variables)
    try:
        _only_or_named(file, option)
    except SourceError:
        return False
    return True


class _FileMatch(NamedTuple):
    file: SourceFile
    values: Values


def _files_matching(pattern: Pattern, inventory: Inventory) -> Iterator[_FileMatch]:
    anchors = frozenset(inventory.anchors)
    for file in inventory.files:
        if found := match_below(pattern, file.source.name, anchors):
            anchor, values = found
            yield _FileMatch(file, (anchor, *values))


def find_matches(options: Sequence[FieldOption], inventory: Inventory) -> list[list[VariableMatch]]:
    """Return each option's matches, in natural order.

    What fits several patterns goes to the one with the most literal text.
    """
    patterns = {option.files for option in options if option.files}
    fitting = {pattern: list(_files_matching(pattern, inventory)) for pattern in patterns}
    exactness = {
        each.file.source.name: pattern.literal_length
        for pattern in sorted(patterns, key=lambda pattern: pattern.literal_length)
        for each in fitting[pattern]
    }

    matches = []
    for option in options:
        if option.files:
            exact = option.files.literal_length
            files = [each for each in fitting[option.files] if exactness[each.file.source.name] == exact]
        elif keys := option.file_keys:
            holding = ((file, keys[file.source.name]) for file in inventory.files if file.source.name in keys)
            files = [_FileMatch(file, () if key is None else (key,)) for file, key in holding]
        else:
            files = [_FileMatch(f, (f.source.name,)) for f in inventory.files if f.source.name not in exactness]
        if isinstance(option.variable, Pattern):
            rivals = [other for other in options if other.files is option.files and _is_more_exact(other, option)]
            matches.append([match for each in files for match in _in_file(option, option.variable, each, rivals)])
        else:
            matches.append(list(_one_in_each(option, files)))
    return matches


def _one_in_each(option: FieldOption, files: Sequence[_FileMatch]) -> Iterator[VariableMatch]:
    contents, variable = None, None
    for file, values in files:
        if file.contents is not contents:  # consecutive files mostly share their contents
            contents, is_there = file.contents, not option.optional or option.variable is None or _holds(file, option)
            variable = _only_or_named(file, option) if is_there else None
        if variable:
            yield VariableMatch(file, variable, values)


def _is_more_exact(other: FieldOption, option: FieldOption) -> bool:
    if not isinstance(option.variable, Pattern) or other.variable is None:
        return False
    return isinstance(other.variable, str) or other.variable.literal_length > option.variable.literal_length


def _in_file(
    option: FieldOption, pattern: Pattern, found: _FileMatch, rivals: Sequence[FieldOption]
) -> Iterator[VariableMatch]:
    """Yield the variables of one file that fit a pattern, except those that a more exact option in ``rivals`` takes."""
    file = found.file

    def values_of(name: str) -> Values | None:
        for rival in rivals:
            if name == rival.variable or (isinstance(rival.variable, Pattern) and rival.variable.match(name)):
                return None
        return pattern.match(name)

    for skipped in file.contents.skipped:
        if values_of(skipped.name) is not None:
            raise SourceError(f"{file.source.url}: cannot take {skipped.name}: {skipped.reason}.")
    keys, names = option.keys, option.variable_names
    of_file = dict(zip(keys, found.values))
    matches = []
    for variable in file.contents.variables:
        if variable.role != "hidden" and (values := values_of(variable.name)) is not None:
            merged = dict(zip(names, values)) | of_file
            # a placeholder in both patterns must have one value
            if all(merged[name] == value for name, value in zip(names, values)):
                matches.append(VariableMatch(file, variable, tuple(merged[key] for key in keys)))
    # A pattern for the data, such as {station}, also fits the name of its coordinate.
    matches = [match for match in matches if not match.variable.is_coordinate] or matches
    yield from sorted(matches, key=lambda match: natural_key(match.variable.name))


def _only_or_named(file: SourceFile, option: FieldOption) -> Variable:
    """Return the variable that the option names, or the file's only or main variable if it names none."""
    variables = file.contents.variables
    if isinstance(option.variable, str):
        for variable in variables:
            if variable.name == option.variable:
                return variable
        return ByExpression(option.variable).select(whole_file(file)).variable
    shown = [variable for variable in variables if variable.role == "main"]
    shown = shown or [variable for variable in variables if variable.role != "hidden"]
    if len(shown) == 1:
        return shown[0]
    reasons = "".join(f" Cannot take {item.name}: {item.reason}." for item in file.contents.skipped[:2])
    example = f"{option.files.text if option.files else 'FILES'}{FILES_END}{shown[0].name if shown else 'VARIABLE'}"
    raise SourceError(
        f"{file.source.url} has the variables {listing(variable.name for variable in shown)}.{reasons} "
        f"Name the one for {option.field}, as in --field '{option.field}={example}'."
    )
