"""Gives each recording the variables that the fields ask for. ``prepare`` calls it before the guess.

After the plan is made, ``ShapedRecordings.describe`` adds the names of the axes, and the channels' names and units.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from zarrloader.arrays import DType, text_array
from zarrloader.errors import SourceError, UsageError
from zarrloader.ingestion.discover.ignoring import ignoring
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.guess.suggestions import Suggestion, Undecided
from zarrloader.ingestion.patterns import FILES_END, OPTIONAL, compile_pattern, match_below
from zarrloader.ingestion.plan.plan import Plan, PlannedField
from zarrloader.ingestion.plan.segments import CHANNEL
from zarrloader.ingestion.recipe import EVERY_FLOAT, MAIN
from zarrloader.ingestion.recordings.channels import SIGNAL, STATUS, ChannelField, factor_between
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.dense import InMemory
from zarrloader.sources.edf.header import ANNOTATIONS, EDF, Recording, recording_of
from zarrloader.sources.edf.signals import EdfSignals
from zarrloader.sources.file import Source
from zarrloader.sources.protocol import Variable
from zarrloader.sources.whole_files import SAMPLE_RATE
from zarrloader.store.store import Store
from zarrloader.text import listing
from zarrloader.writing.specs import DatasetGrid, StaticSpec

_AXES, _UNITS, _STATUS_FIELD = ("time", CHANNEL), f"{CHANNEL}_units", STATUS.lower()


@dataclass(frozen=True)
class ShapedRecordings:
    inventory: Inventory
    request: IngestRequest
    fields: tuple[ChannelField, ...] = ()

    def describe(self, plan: Plan) -> Plan:
        """Make the fields of signals ragged in time, and give them their axes, channel names and units."""
        if not self.fields:
            return plan
        fields = tuple(self._described(planned, plan) for planned in plan.fields)
        return replace(plan, fields=fields, notices=(*plan.notices, *filter(None, map(_about_rates, self.fields))))

    def _described(self, planned: PlannedField, plan: Plan) -> PlannedField:
        segment = next((segment for segment in plan.segments if planned.name in segment.extracts), None)
        if segment is None or not isinstance(signal := segment.extracts[planned.name].data, EdfSignals):
            return planned
        # An appended recording may have another length, even if the first ones agree.
        planned = planned.as_ragged().with_spec(axes=_AXES)
        if signal.dtype.kind != "f":
            return planned.with_spec(axes=(_AXES[0], None))
        units = next((each for each in self.fields if each.name == planned.key), self.fields[0]).units
        statics = (
            StaticSpec(CHANNEL, (CHANNEL,), text_array(list(units)), is_coordinate=True),
            StaticSpec(_UNITS, (CHANNEL,), text_array(list(units.values())), is_coordinate=True),
        )
        distinct = set(units.values())
        attributes = {"units": distinct.pop()} if len(distinct) == 1 and all(distinct) else {}
        return planned.with_spec(attributes=attributes, grid=DatasetGrid(statics, origin=segment.source.name))


def shape_recordings(inventory: Inventory, request: IngestRequest, base: Store | None) -> ShapedRecordings:
    """Return the inventory with the recordings' variables, and the request with their fields and sample axis set."""
    recordings = {source: recording_of(contents) for source, contents in inventory.files if contents.format == EDF}
    if not recordings:
        return ShapedRecordings(inventory, request)
    _require_whole_samples(request)
    if not request.recipe.fields:
        _require_one_format(inventory, recordings, request)
    asked = request.recipe.fields or {SIGNAL: SIGNAL}
    fields = tuple(_channel_fields(asked, recordings, inventory, base))
    _require_fit(fields, request)

    variables: dict[Source, dict[str, Variable]] = {source: {} for source in recordings}
    for field in fields:
        rate = SAMPLE_RATE if len(fields) == 1 or field.name == SIGNAL else f"{field.name}_{SAMPLE_RATE}"
        dtype = _float_type(field, request, base)
        for source, recording in field.recordings.items():
            variables[source] |= {each.name: each for each in _variables_of(recording, field, dtype, rate)}
        # The rate and the annotations come along by themselves only from the first field's file, so the others' are
        # named.
        if field.files != fields[0].files:
            asked = {**asked, rate: field.files + rate, f"{field.name}_{ANNOTATIONS}": field.files + ANNOTATIONS}
    files = tuple(_with_variables(file, variables.get(file.source, {})) for file in inventory.files)
    request = request.with_recipe(fields=asked, axes={MAIN: None, **request.recipe.axes})
    return ShapedRecordings(replace(inventory, files=files), request, fields)


def _require_whole_samples(request: IngestRequest) -> None:
    if any(axis is not None for axis in request.recipe.axes.values()):
        raise UsageError(
            "A recording is one sample, so leave out --sample-axis. The loader cuts windows, with patch={'time': 1000}."
        )


def _require_one_format(inventory: Inventory, recordings: Collection[Source], request: IngestRequest) -> None:
    if others := [source for source, _ in inventory.files if source not in recordings]:
        raise Undecided(
            f"Recordings lie beside other arrays, such as {others[0].name}. To pair them, give each a field, as in "
            "--field 'signal={id}.edf' --field 'y={id}.npy'. The sources can also be read",
            [
                Suggestion("with only the recordings", ignoring(others, list(recordings), request)),
                Suggestion("without the recordings", ignoring(list(recordings), others, request)),
            ],
        )


def _channel_fields(
    asked: Mapping[str, str], recordings: Mapping[Source, Recording], inventory: Inventory, base: Store | None
) -> Iterator[ChannelField]:
    anchors = frozenset(inventory.anchors)
    for name, where in asked.items():
        files, mark, variable = where.removesuffix(OPTIONAL).partition(FILES_END)
        pattern = compile_pattern(files.removeprefix("./"))
        named = {source for source, _ in inventory.files if match_below(pattern, source.name, anchors)}
        if mark or named or files.lower().endswith((".edf", ".bdf")):
            own = {source: each for source, each in recordings.items() if source in named}
            field = ChannelField(name, files + FILES_END, variable or SIGNAL, own, _stored_units(name, base))
        else:
            field = ChannelField(name, "", where, recordings, _stored_units(name, base))
        comes_along = field.variable in (ANNOTATIONS, _STATUS_FIELD) or field.variable.endswith(SAMPLE_RATE)
        if field.recordings and not comes_along:
            yield field


def _stored_units(name: str, base: Store | None) -> dict[str, str]:
    labels = base.axis_labels(base.fields[name], CHANNEL) if base and name in base.fields else None
    if base is None or labels is None:
        return {}
    along = base.catalogue.description.fields[name].dims[-1:]
    stored = (each.name for each in base.statics.values() if (each.source_name, each.axes) == (_UNITS, along))
    return next((dict(zip(labels.tolist(), base.static(static).tolist())) for static in stored), {})


def _require_fit(fields: tuple[ChannelField, ...], request: IngestRequest) -> None:
    """Raise an error, with commands where possible, unless every recording gives every channel of its fields."""
    for field in fields:
        with_channels = {source: each for source, each in field.recordings.items() if each.channels}
        bare = [source for source in field.recordings if source not in with_channels]
        rest = replace(field, recordings=with_channels)
        problems = [rest.problem()] if with_channels else []
        if bare:
            problems.append(
                f"There are annotations and no signals in {listing((source.name for source in bare), 3)}. Read them "
                "with edfio.read_edf(path).annotations, and give the loader a table of them, with zl.Patches(at=...)."
            )
        if not (problem := "\n".join(filter(None, problems))):
            continue
        suggestions: list[Suggestion] = []
        if with_channels and request.sources:  # a comparison with the store has no sources, and so no command
            suggestions = list(rest.suggestions(ignoring(bare, list(with_channels), request)))
        if not suggestions:
            raise SourceError(f"{problem}\nChoose channels with --field 'signal=NAME,NAME', or files with --ignore.")
        raise Undecided(f"{problem}\nNothing was written. The recordings can be read", suggestions)


def _float_type(field: ChannelField, request: IngestRequest, base: Store | None) -> DType:
    """Choose float32, which holds the 16 bits of EDF, unless float64 is wanted or the 24 bits of BDF need it."""
    dtypes, stored = request.recipe.dtypes, base.fields.get(field.name) if base else None
    is_wanted = dtypes.get(field.name, dtypes.get(EVERY_FLOAT)) == "float64" or (stored and stored.dtype == np.float64)
    fits = all(each.channels[name].fits_float32 for each in field.recordings.values() for name in field.units)
    return np.dtype(np.float32 if fits and not is_wanted else np.float64)


def _variables_of(recording: Recording, field: ChannelField, dtype: DType, rate: str) -> Iterator[Variable]:
    channels = [recording.channels[name] for name in field.units]
    factors = [factor_between(channel.units, units) or 1.0 for channel, units in zip(channels, field.units.values())]
    signal = EdfSignals(recording.records, [channel.number for channel in channels], factors, dtype)
    yield Variable(field.variable, signal, "main" if field.variable == SIGNAL else "plain")
    yield Variable(rate, InMemory(np.array(channels[0].rate)), "column")
    if field.variable == SIGNAL and STATUS in recording.channels.keys() - field.units.keys():
        codes = EdfSignals(recording.records, [recording.channels[STATUS].number], [1.0], np.dtype(np.int32))
        yield Variable(_STATUS_FIELD, codes, "column")


def _with_variables(file: SourceFile, variables: Mapping[str, Variable]) -> SourceFile:
    if not variables:
        return file
    return file._replace(contents=replace(file.contents, variables=[*variables.values(), *file.contents.variables]))


def _about_rates(field: ChannelField) -> str | None:
    first = next(iter(field.units))
    rates = {each.channels[first].rate: source.name for source, each in field.recordings.items()}
    if len(rates) == 1:
        return None
    examples = listing((f"{rate:g} Hz in {name}" for rate, name in rates.items()), 3)
    return f"The rows of {field.name} differ in sample rate ({examples}). They are not resampled."
