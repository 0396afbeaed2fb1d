"""Choose between the recognisers' proposals, and say each one as a command."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

from zarrloader.errors import SourceError, ZarrloaderError
from zarrloader.ingestion.discover.inventory import Inventory
from zarrloader.ingestion.guess.accounting import Shortfall, find_shortfall
from zarrloader.ingestion.guess.completion import NoRows, complete
from zarrloader.ingestion.guess.options import Option, named_fields, offer, other_grain, scalars_left_out, spelt_out
from zarrloader.ingestion.guess.overlaps import refuse_overlaps
from zarrloader.ingestion.guess.proposal import Omission, Proposal, Proposals, field_name
from zarrloader.ingestion.guess.recognise import recognise
from zarrloader.ingestion.plan.planner import make_plan
from zarrloader.ingestion.plan.reading import Reading
from zarrloader.ingestion.recipe import MAIN, Axis
from zarrloader.ingestion.request import IngestRequest
from zarrloader.store.store import Store
from zarrloader.text import listing

_MOST_OPTIONS = 12
#: In a larger collection, the readings that are only mentioned are tried on the files with the first numbers.
_MOST_FILES_TRIED, _NUMBERS_TRIED = 1000, 20
#: A command that names more fields than this is of no use to anyone.
_MOST_FIELDS_NAMED = 40


@dataclass(frozen=True)
class _Settled:
    """A proposal, with all that it left open decided."""

    request: IngestRequest
    reading: Reading
    shortfall: Shortfall | None
    in_doubt: bool

    def pinned(self) -> IngestRequest:
        """The request with its fields and folders named, so that nothing is recognised anew."""
        if self.request.recipe.fields:
            return self.request
        return self.request.with_recipe(fields=named_fields(self.reading), path_fields=self.reading.recipe.path_fields)


def guess_reading(inventory: Inventory, request: IngestRequest, base: Store | None) -> Reading:
    """``base`` is the store that is appended to. Its recipe has settled the layout, so nothing is recognised."""
    if base is not None:
        return complete(inventory, request, base).reading
    if not request.recipe.fields:
        refuse_overlaps(inventory, request)
    proposals = recognise(inventory, request.recipe)
    try:
        best = _settle(proposals.best, inventory, request)
        _check_plan_unless_alone(best.reading, proposals)
    except SourceError as error:
        if type(error) in (SourceError, NoRows) and (
            others := _distinct(_options_of(proposals.others, inventory, request))
        ):
            raise SourceError(offer(f"{error}\nThe sources can also be read with", others, False)) from error
        raise

    description = proposals.best.description if proposals.best.features or proposals.tied else "these options"
    basis = best.pinned() if proposals.tied else best.request
    chosen = Option(description, spelt_out(basis, best.reading))
    turned = [] if request.recipe.axes else _that_run([other_grain(basis, best.reading)], inventory)
    if proposals.best.features:
        turned = [option._replace(description=f"{description}, and {option.description}") for option in turned]
    others = _distinct(chain(turned, _options_of(proposals.others, inventory, request)), unlike=chosen)
    if best.shortfall:
        remedies = [*_remedies(best, inventory), *others, *_anyway(best)]
        raise SourceError(offer(f"{best.shortfall.problem} Choose a reading:", _distinct(remedies), False))
    if others and (proposals.tied or best.in_doubt):
        raise SourceError(offer("The sources can be read in more than one way. Choose one:", [chosen, *others], False))

    notices = []
    if _was_guessed(best, request):
        notices.append(offer("The sources are read with", [chosen], already_written=True))
    if others:
        notices.append(offer("If that is not what they hold, they can also be read with", others, already_written=True))
    if scalars := scalars_left_out(best.reading):
        notices.append(
            f"Each file has a single value of {listing(scalars, 4)}. To repeat one on all the file's rows, "
            f"add {shlex.join(['--sample-axis', f'{scalars[0]}=none'])}."
        )
    return replace(best.reading, notices=(*best.reading.notices, *notices))


def _check_plan_unless_alone(reading: Reading, proposals: Proposals) -> None:
    """Where files do not fit together, another reading may be the remedy, so that must be known here."""
    if proposals.others and len(reading.cohorts) > 1:
        make_plan(reading, None)


def _settle(proposal: Proposal, inventory: Inventory, request: IngestRequest) -> _Settled:
    by_default = not request.recipe.fields
    if proposal.path_fields is not None:
        request = request.with_recipe(path_fields=proposal.path_fields)
    if proposal.fields:
        request = request.with_recipe(fields=proposal.fields)
    completed = complete(inventory, request, None, tentative=by_default and bool(proposal.fields))
    reading = completed.reading
    if not (by_default and proposal.fields):
        return _Settled(request, reading, find_shortfall(reading, ()) if by_default else None, False)

    # What does not fit is dropped from the proposal, but a value for a whole group is repeated on its rows.
    scalars = scalars_left_out(reading)
    skipped = {name: why for name, why in reading.skipped.items() if name not in scalars}
    shortfall = find_shortfall(replace(reading, skipped=skipped), proposal.omissions)
    if dropped := [name for name in proposal.required if name in skipped]:
        omission = Omission(dropped[0], 0, is_label=False)
        shortfall = Shortfall(f"{proposal.fields[dropped[0]]} would be left out: {skipped[dropped[0]]}.", omission)
    kept = [name for name in (*reading.variable_fields, *scalars) if name in proposal.fields]
    request = request.with_recipe(
        fields={name: proposal.fields[name] for name in kept},
        axes={**reading.recipe.axes, **dict.fromkeys(scalars)},
    )
    in_doubt = completed.in_doubt
    del completed, reading  # with many files, two readings at once are the peak of the whole ingest
    final = complete(inventory, request, None).reading
    skipped |= {omission.name: "it is not there for each sample" for omission in proposal.omissions}
    return _Settled(request, replace(final, skipped=skipped), shortfall, in_doubt)


def _was_guessed(best: _Settled, request: IngestRequest) -> bool:
    asked, used = request.recipe, best.reading.recipe
    folders = asked.path_fields is None and bool(used.path_fields)
    main = best.reading.cohorts[0].choices[best.reading.variable_fields[0]].example
    axis = not asked.axes and used.axes.get(MAIN, 0) != 0 and not (main.variable.data.elements and not main.shape)
    return used.fields != asked.fields or folders or axis


def _options_of(proposals: Iterable[Proposal], inventory: Inventory, request: IngestRequest) -> Iterator[Option]:
    """The proposals that work, each as its arrays seem to be meant, and the other way."""
    tried = _thinned(inventory)
    for proposal in proposals:
        settled = _settle_somehow(proposal, tried, _without_table(request))
        if settled is None:
            continue
        explicit = settled.pinned().with_recipe(labels=request.recipe.labels, dtypes=request.recipe.dtypes)
        if settled.shortfall or len(explicit.recipe.fields) > _MOST_FIELDS_NAMED:
            continue
        yield Option(proposal.description, spelt_out(explicit, settled.reading))
        for turned in [] if request.recipe.axes else _that_run([other_grain(explicit, settled.reading)], tried):
            yield Option(f"the same, with {turned.description}", turned.request)


def _settle_somehow(proposal: Proposal, inventory: Inventory, request: IngestRequest) -> _Settled | None:
    """Where the axis would be a question of its own, the first answer that works."""
    answers: list[Mapping[str, Axis]] = [request.recipe.axes] if request.recipe.axes else [{}, {MAIN: 0}, {MAIN: None}]
    for axes in answers:
        with suppress(ZarrloaderError):
            settled = _settle(proposal, inventory, request.with_recipe(axes=axes))
            make_plan(settled.reading, None)
            return settled
    return None


def _that_run(options: Iterable[Option | None], inventory: Inventory) -> list[Option]:
    working = []
    for option in filter(None, options):
        with suppress(ZarrloaderError):
            make_plan(complete(_thinned(inventory), _without_table(option.request), None).reading, None)
            working.append(option)
    return working


def _without_table(request: IngestRequest) -> IngestRequest:
    """Joining a large table again for each reading that is only mentioned would take longer than the ingest."""
    return request.with_recipe(labels=(), dtypes={}) if request.recipe.labels else request


def _thinned(inventory: Inventory) -> Inventory:
    """Files that pair have the same number, so they stay together."""
    if len(inventory.files) <= _MOST_FILES_TRIED:
        return inventory
    numbers = [(re.findall("[0-9]+", file.source.name.rpartition(".")[0]) or [""])[-1] for file in inventory.files]
    first = set(list(dict.fromkeys(numbers))[:_NUMBERS_TRIED])
    return replace(inventory, files=tuple(file for file, number in zip(inventory.files, numbers) if number in first))


def _distinct(options: Iterable[Option], unlike: Option | None = None) -> list[Option]:
    """Each command once."""
    seen = {unlike.request.command()} if unlike else set()
    distinct = []
    for option in options:
        if (command := option.request.command()) not in seen:
            seen.add(command)
            distinct.append(option)
        if len(distinct) == _MOST_OPTIONS:
            break
    return distinct


def _remedies(best: _Settled, inventory: Inventory) -> Iterator[Option]:
    """Ways to take what would be left out."""
    assert best.shortfall is not None
    omission, request = best.shortfall.omission, best.request
    candidates = []
    if scalars := scalars_left_out(best.reading):
        repeated = request.with_recipe(axes={**best.reading.recipe.axes, **dict.fromkeys(scalars)})
        candidates.append(Option(f"one {omission.name} for all the rows of a file", repeated))
    elif omission.where:
        alone = {field_name(omission.name.rpartition("/")[2], ()): omission.where}
        candidates.append(Option(f"{omission.name} alone", request.with_recipe(fields=alone, axes={})))
    yield from _that_run(candidates, inventory)


def _anyway(best: _Settled) -> Iterator[Option]:
    assert best.shortfall is not None
    explicit = spelt_out(best.pinned(), best.reading)
    yield Option(f"without {best.shortfall.omission.name}", explicit)
