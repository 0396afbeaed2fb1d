"""Checks that the recordings have the channels of a field, at one rate and in units that can be converted.

If they do not, it suggests commands that take fewer channels or fewer files. ``shaping`` calls it.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from zarrloader.ingestion.discover.ignoring import ignoring
from zarrloader.ingestion.guess.suggestions import Suggestion
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.edf.header import Recording
from zarrloader.sources.edf.signals import EdfChannel
from zarrloader.sources.file import Source
from zarrloader.text import listing, plural, suggest

#: The name of the variable that has all of a file's channels, and of its field.
SIGNAL = "signal"
#: BioSemi's channel of trigger codes. It is kept out of the signal, because it would show a model the labels.
STATUS = "Status"
_VOLTS = re.compile("([nuµμm]?)v(olts?)?", re.IGNORECASE)
_EXPONENTS = {"n": -9, "u": -6, "µ": -6, "μ": -6, "m": -3, "": 0}
_MOST_RATES_OFFERED = 3


def factor_between(units: str, wanted: str) -> float | None:
    """Return the factor that converts values to the ``wanted`` units, or None.

    Only multiples of volts are converted.
    """
    given_volts, wanted_volts = _VOLTS.fullmatch(units.lower()), _VOLTS.fullmatch(wanted.lower())
    if given_volts and wanted_volts:
        return 10.0 ** (_EXPONENTS[given_volts[1]] - _EXPONENTS[wanted_volts[1]])
    return 1.0 if units == wanted else None


def ordinary_channels(recording: Recording) -> list[str]:
    return [name for name in recording.channels if not (name == STATUS and recording.records.is_bdf)]


@dataclass(frozen=True)
class ChannelField:
    """One field of channels, with the recordings that give it."""

    name: str
    #: The first part of the field's ``--field``. It is empty, or a pattern followed by ``::``.
    files: str
    #: The second part: "signal" for all channels, or a list of channels with commas.
    variable: str
    recordings: Mapping[Source, Recording]
    #: In an append, the units of each stored channel, in the stored order.
    stored: Mapping[str, str]

    @cached_property
    def units(self) -> dict[str, str]:
        """The units of each of the field's channels, in order. They are the repository's, or else the first file's."""
        first = next(iter(self.recordings.values()))
        listed = [name.strip() for name in self.variable.split(",")]
        names = list(self.stored) or ordinary_channels(first) if self.variable == SIGNAL else listed
        own = {name: channel.units for name, channel in first.channels.items()} | dict(self.stored)
        return {name: own.get(name, "") for name in names}

    def problem(self) -> str | None:
        """Say why the recordings cannot make this field, or return None if they can."""
        if self.variable != SIGNAL and len(self.units) <= self.variable.count(","):
            return f"--field {self.name} has a channel twice."
        return next(filter(None, map(self._problem_in, self._one_of_each_kind)), None)

    @cached_property
    def _one_of_each_kind(self) -> list[Source]:
        """One file for each distinct description of channels. Most files share theirs with others."""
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
        """Yield commands that would work: first with the channels that all files have, then without the odd files."""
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
        """Yield commands that keep all these recordings, and take only channels that fit together."""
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
        """Group the wanted channels that every file has by their sample rates. The fastest group comes first."""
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
