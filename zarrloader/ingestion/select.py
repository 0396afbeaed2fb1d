"""Which variables become fields, and along which axes: decided from the headers of all the sources."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from zarrloader.arrays import TEXT
from zarrloader.errors import SourceError, UsageError
from zarrloader.ingestion.axes import batch_evidence, fitting_axes, guess_axis, looks_like_label
from zarrloader.ingestion.options import FIRST, Axis, Options
from zarrloader.ingestion.variables import Candidate, Group, Padded, find, size_of
from zarrloader.text import format_shape, listing, suggest

_AUTO = object()


@dataclass
class Kind:
    """Groups that are planned alike, seen through the first of them."""

    group: Group
    count: int = 0
    rows: int = 0
    candidates: dict[str, Candidate] = field(default_factory=dict)
    #: The sample axis of each candidate that has one entry for each sample.
    axes: dict[str, Axis] = field(default_factory=dict)
    #: The ``--field`` text or default name that each candidate is found by.
    keys: dict[str, str] = field(default_factory=dict)

    def candidate(self, name: str, group: Group) -> Candidate:
        """A field's variable in any group of this kind."""
        key = self.keys[name]
        found = Candidate(group.variables[key[1:]]) if key[0] == "=" else find(group, key[1:])
        axes = len(self.candidates[name].shape)
        if len(found.shape) < axes:
            return found._replace(variable=replace(found.variable, data=Padded(found.variable.data, axes)))
        return found


class Selection:
    """``names`` are the fields in order, and ``kinds`` gives each group's plan."""

    def __init__(self, groups: list[Group], options: Options, one_each: str | None) -> None:
        """``one_each`` says what suggests that each file is one sample: "folders", "table" or nothing."""
        self.options = options
        self.notices: list[str] = []
        self.passed: dict[str, str] = {}
        known: dict[Any, Kind] = {}
        self.kinds = [known.setdefault(group.signature(), Kind(group)) for group in groups]
        for kind in self.kinds:
            kind.count += 1
        kinds = [kind for kind in known.values() if kind.group.variables or kind.group.contents.skipped]
        if not any(kind.group.variables for kind in kinds):
            reasons = "; ".join(f"{s.name}: {s.reason}" for kind in kinds[:1] for s in kind.group.contents.skipped[:3])
            raise SourceError(f"{groups[0].source.url} holds no array that can be ingested. {reasons}".strip())
        self.names = self._find_candidates(kinds)
        self.first = self.names[0]
        self.axis = self._first_axes(kinds, one_each)
        self.filled = [kind for kind in kinds if kind.rows]
        if not self.filled:
            raise SourceError(f"The sources hold no rows: {kinds[0].candidates[self.first].describe()} is empty.")
        self._refuse_ragged()
        self.names = [self.first, *filter(self._place, self.names[1:])]

    def _find_candidates(self, kinds: list[Kind]) -> list[str]:
        asked = self.options.fields
        lone = not asked and all(len(kind.group.variables) == 1 for kind in kinds)
        lone = lone and len({next(iter(kind.group.variables)) for kind in kinds}) > 1
        if lone:
            self.notices.append("Each file has one variable, under different names. It becomes the field x.")
        spellings: dict[str, str] = {}
        for kind in kinds:
            for name, text in asked.items():
                kind.candidates[name], kind.keys[name] = find(kind.group, text), f"?{text}"
            for key, variable in kind.group.variables.items():
                if variable.role == "column" or not (asked or variable.role == "hidden"):
                    # X in one file and x in another are one field; in the same file they are two.
                    name = "x" if lone else spellings.setdefault(key.lower(), key)
                    name = key if name != key and name in kind.group.variables or asked else name
                    if name in kind.candidates and kind.candidates[name].variable is variable:
                        continue
                    name = variable.name.replace("/", "_") if name in kind.candidates else name
                    kind.candidates[name], kind.keys[name] = Candidate(variable), f"={key}"
        names = list(dict.fromkeys(name for kind in kinds for name in kind.candidates))
        if asked:
            return names
        lead = max(kinds, key=lambda kind: sum(size_of(c.variable) for c in kind.candidates.values()))

        def rank(name: str) -> tuple[Any, ...]:
            variable = lead.candidates[name].variable
            leads = variable.role == "main" or (variable.name, variable.field) == ("0", "x")
            largest = max(size_of(other.variable) for other in lead.candidates.values())
            return (
                leads,
                name.lower() == "x" and 8 * size_of(variable) >= largest,
                size_of(variable),
                not looks_like_label(name),
            )

        first = max(lead.candidates, key=rank)
        for kind in kinds:
            if first not in kind.candidates:
                raise self._absent(first, lead, kind)
        return [first, *(name for name in names if name != first)]

    def _absent(self, name: str, has: Kind, lacks: Kind) -> SourceError:
        variable = has.candidates[name].variable.name
        why = [f" ({s.reason})" for s in lacks.group.contents.skipped if s.name == variable]
        there = listing(v.name for v in lacks.group.variables.values())
        return SourceError(
            f"{has.group.source.url} has the variable {variable}, but {lacks.group.source.url}"
            f"{f' ({lacks.group.split})' if lacks.group.split else ''} does not{''.join(why)}; it has {there}. "
            "Choose the variables that every file has with --field NAME=VARIABLE."
        )

    def _others(self, kind: Kind) -> list[Candidate]:
        return [c for name, c in kind.candidates.items() if name != self.first and name not in self.options.axes]

    def _first_axes(self, kinds: list[Kind], one_each: str | None) -> Any:
        """Set the first field's axis and the row count of every kind. Return the axis, if it is one for all."""
        options = self.options
        if unknown := sorted(options.axes.keys() - {FIRST, *self.names}):
            raise UsageError(f"--sample-axis names no field {unknown[0]!r}. {suggest(unknown[0], self.names)}")
        asked: Any = options.axes.get(FIRST, options.axes.get(self.first, _AUTO))
        mains = [(kind.group, kind.candidates[self.first]) for kind in kinds]
        if asked is _AUTO and one_each and all(main.variable.axis is None for _, main in mains):
            evidence = batch_evidence(mains, self._others(kinds[0]))
            if evidence is None:
                asked = None
                self.notices.append("Each file is taken as one sample. If it holds many, pass --sample-axis 0.")
            elif one_each == "folders":
                raise SourceError(
                    f"Files in class folders are usually one sample each, but these look like batches: {evidence}.\n"
                    f"  many samples in each file:\n    {options.command('--sample-axis', '0')}\n"
                    f"  one sample in each file, all of one shape:\n    {options.command('--sample-axis', 'none')}"
                )
        guesses: dict[bool, int] = {}
        # The largest file decides, since a short one's lengths agree by accident more easily.
        for kind in sorted(kinds, key=lambda kind: -math.prod(kind.candidates[self.first].shape)):
            first, matlab = kind.candidates[self.first], kind.group.contents.matlab
            axis = first.variable.axis if asked is _AUTO else asked
            if asked is _AUTO and not first.shape:
                axis = None
            elif asked is _AUTO and axis is None:
                if matlab not in guesses:
                    guesses[matlab] = guess_axis(kind.group, first, self._others(kind), options)
                    if guesses[matlab] or (matlab and len(first.shape) > 2):
                        self.notices.append(
                            f"Samples are taken along axis {guesses[matlab]} of {first.describe()}. "
                            "Choose another with --sample-axis."
                        )
                axis = guesses[matlab]
            axis = self._settle(self.first, kind, axis, kinds)
            shape = kind.candidates[self.first].shape
            kind.rows = 1 if axis is None else shape[axis] if any(shape) else 0
        used = {kind.axes[self.first] for kind in kinds}
        return used.pop() if len(used) == 1 and all(m.variable.axis is None for _, m in mains) else _AUTO

    def recorded_axes(self) -> dict[str, Axis]:
        """What an append must repeat to read its files the same way."""
        return self.options.axes | ({} if self.axis is _AUTO else {FIRST: self.axis})

    def _settle(self, name: str, kind: Kind, axis: Axis, kinds: Iterable[Kind]) -> Axis:
        """Check an axis that was chosen for a field, and record it."""
        candidate = kind.candidates[name]
        if axis is not None:
            most = len(candidate.shape)
            if kind.group.contents.matlab and not candidate.variable.cell_axes:
                most = max(len(other.candidates[name].shape) for other in kinds if name in other.candidates)
            given, axis = axis, axis + most if axis < 0 else axis
            # An append may bring only such files, with no longer one to show the axis.
            most += kind.group.contents.matlab and self.options.append
            if len(candidate.shape) <= axis < most and not candidate.pick and any(candidate.shape):
                padded = replace(candidate.variable, data=Padded(candidate.variable.data, axis + 1))
                candidate = kind.candidates[name] = Candidate(padded)
            if axis not in candidate.axes and (any(candidate.shape) or not candidate.shape):
                raise SourceError(
                    f"{kind.group.source.url}: axis {given} of {candidate.describe()} cannot run over the samples. "
                    f"The axes that can are {listing(candidate.axes)}, counted from 0; an index must leave it whole."
                )
        kind.axes[name] = axis
        return axis

    def _refuse_ragged(self) -> None:
        """A list of unequal samples is the data itself, so leaving it out would make a useless store."""
        for kind in self.filled if not self.options.fields else ():
            for skipped in kind.group.contents.skipped:
                if skipped.samples > 1 and (
                    skipped.samples == kind.rows or size_of(kind.candidates[self.first].variable) <= 1
                ):
                    raise SourceError(
                        f"{kind.group.source.url}: cannot take {skipped.name}: {skipped.reason}. Pad or crop the "
                        "samples to one shape, or choose other variables with --field."
                    )

    def _place(self, name: str) -> bool:
        """Find a field's axis in every kind, and say whether to take it."""
        present = [kind for kind in self.filled if name in kind.candidates]
        for kind in present:
            candidate, main_axis = kind.candidates[name], kind.axes[self.first]
            if name in self.options.axes or main_axis is None:
                axis = self._settle(name, kind, self.options.axes.get(name), present)
                if axis is not None and kind.candidates[name].shape[axis] != kind.rows:
                    del kind.axes[name]
            elif len(axes := fitting_axes(candidate, kind.rows, main_axis)) > 1:
                commands = (f"    {self.options.command('--sample-axis', f'{name}={axis}')}" for axis in axes)
                problem = f"{kind.group.source.url}: several axes of {candidate.describe()} have {kind.rows:,} entries."
                raise SourceError("\n".join([f"{problem} Choose one:", *commands]))
            elif axes:
                kind.axes[name] = axes[0]
            elif kind.rows == 1 and (name in self.options.fields or any(name in k.axes for k in present)):
                kind.axes[name] = None
        fitting = [kind for kind in present if name in kind.axes]
        misfits = [kind for kind in present if name not in kind.axes]
        if not present:
            return False
        variable = present[0].candidates[name].variable
        asked = name in self.options.fields or name in self.options.axes
        if misfits:
            kind = misfits[0]
            candidate = kind.candidates[name]
            votes = sum(k.count * (k.rows > 1) for k in fitting) - sum(k.count for k in misfits)
            near = any(0.8 * kind.rows <= length <= 1.25 * kind.rows for length in candidate.shape)
            if asked or (fitting and votes >= 0) or (looks_like_label(variable.name) and (near or fitting)):
                other = f", as it has in {fitting[0].group.source.url}" if fitting else ""
                raise SourceError(
                    f"{kind.group.source.url}: {kind.candidates[self.first].describe()} has {kind.rows:,} samples, "
                    f"but {candidate.describe()} does not have one entry for each{other}. Correct the file, choose "
                    f"variables with --field, or repeat one value for the whole file with --sample-axis {name}=none."
                )
            return self._pass(variable.name, f"it is {format_shape(candidate.shape)}, not one entry for each sample")
        if len(present) < len(self.filled) and variable.role != "column":
            lacking = next(kind for kind in self.filled if name not in kind.candidates)
            if variable.role == "plain" and (present[0].axes[self.first] is not None or looks_like_label(name)):
                raise self._absent(name, present[0], lacking)
            return self._pass(variable.name, f"{lacking.group.source.name} does not have it")
        shapes = [kind.candidates[name].sample(kind.axes[name])[0] for kind in present]
        if not asked and variable.data.dtype == TEXT and any(shapes):
            return self._pass(variable.name, "it has several texts for each sample")
        if not asked and any(0 in shape for shape in shapes):
            return self._pass(variable.name, "it is empty")
        return True

    def _pass(self, variable: str, reason: str) -> bool:
        self.passed[variable] = reason
        return False
