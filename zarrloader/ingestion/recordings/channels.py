"""Which channels of the recordings make a field, and the commands for recordings that do not fit together."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from zarrloader.ingestion.discover.ignoring import globs_for
from zarrloader.ingestion.guess.suggestions import Suggestion
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.edf.header import Recording
from zarrloader.sources.edf.signals import EdfChannel
from zarrloader.sources.file import Source
from zarrloader.text import listing, plural, suggest

#: The variable with all of a file's channels, and its field.
SIGNAL = "signal"
#: BioSemi's channel of trigger codes. A model that got it with the others would be shown its labels.
STATUS = "Status"
_VOLTS = re.compile("([nuµμm]?)v(olts?)?", re.IGNORECASE)
_EXPONENTS = {"n": -9, "u": -6, "µ": -6, "μ": -6, "m": -3, "": 0}
_MOST_RATES_OFFERED = 3


def factor_between(units: str, wanted: str) -> float | None:
    """What turns values in some units into the wanted ones. Only volts are converted."""
    given_volts, wanted_volts = _VOLTS.fullmatch(units.lower()), _VOLTS.fullmatch(wanted.lower())
    if given_volts and wanted_volts:
        return 10.0 ** (_EXPONENTS[given_volts[1]] - _EXPONENTS[wanted_volts[1]])
    return 1.0 if units == wanted else None


def ordinary_channels(recording: Recording) -> list[str]:
    return [name for name in recording.channels if not (name == STATUS and recording.records.is_bdf)]


@dataclass(frozen=True)
class ChannelField:
    """A field of channels, with the recordings that give it."""

    name: str
    #: The parts of its ``--field``. The first is empty, or a pattern with its mark.
    files: str
    variable: str
    recordings: Mapping[Source, Recording]
    #: The units of each channel in the repository that is appended to, in their order.
    stored: Mapping[str, str]

    @cached_property
    def units(self) -> dict[str, str]:
        """Of each channel, in the field's order. They are those of the repository, or of the first file."""
        first = next(iter(self.recordings.values()))
        listed = [name.strip() for name in self.variable.split(",")]
        names = list(self.stored) or ordinary_channels(first) if self.variable == SIGNAL else listed
        own = {name: channel.units for name, channel in first.channels.items()} | dict(self.stored)
        return {name: own.get(name, "") for name in names}

    def problem(self) -> str | None:
        """Why the recordings cannot make this field."""
        if self.variable != SIGNAL and len(self.units) <= self.variable.count(","):
            return f"--field {self.name} has a channel twice."
        return next(filter(None, map(self._problem_in, self._one_of_each_kind)), None)

    @cached_property
    def _one_of_each_kind(self) -> list[Source]:
        """Files mostly share one description of their channels."""
        first: dict[int, Source] = {}
        for source, recording in self.recordings.items():
            first.setdefault(id(recording.channels), source)
        return list(first.values())

    def _problem_in(self, source: Source) -> str | None:
        channels = self.recordings[source].channels
        others = "the repository" if self.stored else next(iter(self.recordings)).name
        if lacking := [name for name in self.units if name not in channels]:
            detail = f"They are in {others}." if self.variable == SIGNAL else suggest(lacking[0], channels)
            return f"{source.url} lacks the channels {listing(map(repr, lacking))}. {detail}"
        further = [name for name in ordinary_channels(self.recordings[source]) if name not in self.units]
        if further and self.variable == SIGNAL:
            return f"{source.url} has channels that {others} lacks: {listing(further)}."
        for name, units in self.units.items():
            if not channels[name].is_calibrated:
                return f"{source.url} gives {name} no valid physical and digital range, so it has no physical values."
            if factor_between(channels[name].units, units) is None:
                return f"{name} is in {channels[name].units!r} in {source.url}, and in {units!r} in {others}."
        by_rate = defaultdict(list)
        for name in self.units:
            by_rate[channels[name].rate].append(name)
        if len(by_rate) > 1:
            rates = "; ".join(f"{listing(names)} at {rate:g} Hz" for rate, names in by_rate.items())
            return f"{source.url} has channels at different rates, and they are never resampled: {rates}."
        return None if self.units else f"{source.url} has only the channel {STATUS}."

    def suggestions(self, request: IngestRequest) -> Iterator[Suggestion]:
        """With the channels that all files have, and then with the files that are most alike."""
        yield from self.suggestions_by_channels(request)
        kinds = {source: self._kind(source) for source in self.recordings}
        usual = Counter(kinds.values()).most_common(1)[0][0]
        if self.stored or self.variable != SIGNAL:
            odd = [source for source in self.recordings if self._problem_in(source)]
        else:
            odd = [source for source, kind in kinds.items() if kind != usual]
        if 0 < len(odd) < len(self.recordings):
            left_out = set(odd)
            rest = {source: each for source, each in self.recordings.items() if source not in left_out}
            without = f"without {listing((source.name for source in odd), 3)}"
            for suggestion in replace(self, recordings=rest).suggestions_by_channels(
                ignoring(odd, list(rest), request)
            ):
                yield suggestion._replace(description=f"{without}, and {suggestion.description}")

    def _kind(self, source: Source) -> frozenset[tuple[str, str, float, bool]]:
        channels = self.recordings[source].channels
        return frozenset((name, each.units, each.rate, each.is_calibrated) for name, each in channels.items())

    def suggestions_by_channels(self, request: IngestRequest) -> Iterator[Suggestion]:
        if self.problem() is None:
            yield Suggestion("with all the channels", request)
            return
        groups = self._usable_by_rate()
        if self.stored:
            if [names for _, names in groups] == [list(self.stored)]:
                yield Suggestion("with the stored channels", self._with_fields(request, {self.name: list(self.stored)}))
            return
        names = [self.name, *(f"{self.name}_{rate:g}hz".replace(".", "_") for rate, _ in groups[1:])]
        if len(set(names)) == len(groups) > 1:
            fields = dict(zip(names, (channels for _, channels in groups)))
            yield Suggestion("with a field for each rate", self._with_fields(request, fields))
        for rate, channels in groups[:_MOST_RATES_OFFERED]:
            description = f"with only {plural(len(channels), 'channel')} at {rate:g} Hz"
            yield Suggestion(description, self._with_fields(request, {self.name: channels}))

    def _usable_by_rate(self) -> list[tuple[float, list[str]]]:
        """The wanted channels that every file gives, in groups that have one rate in each. The fastest come first."""
        groups: dict[tuple[float, ...], list[str]] = defaultdict(list)
        for name, units in self.units.items():
            everywhere = (self.recordings[source].channels.get(name) for source in self._one_of_each_kind)
            rates = tuple(each.rate for each in everywhere if each and _gives(each, units))
            if len(rates) == len(self._one_of_each_kind):
                groups[rates].append(name)
        return [(rates[0], names) for rates, names in sorted(groups.items(), reverse=True)]

    def _with_fields(self, request: IngestRequest, channels: Mapping[str, Sequence[str]]) -> IngestRequest:
        fields = {name: self.files + ",".join(names) for name, names in channels.items()}
        return request.with_recipe(fields={**request.recipe.fields, **fields})


def _gives(channel: EdfChannel, units: str) -> bool:
    return channel.is_calibrated and factor_between(channel.units, units) is not None


def ignoring(files: Sequence[Source], kept: Sequence[Source], request: IngestRequest) -> IngestRequest:
    globs = globs_for(files, [*(source.url for source in kept), *request.recipe.labels])
    return request.with_recipe(ignore=(*request.recipe.ignore, *globs))
