"""Choose between the proposals, and say each one as a command."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from zarrloader.errors import SourceError, ZarrloaderError
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.guess.accounting import Shortfall, find_shortfall
from zarrloader.ingestion.guess.arrangements import propose
from zarrloader.ingestion.guess.completion import NoRows, complete
from zarrloader.ingestion.guess.levels import UnevenDepths
from zarrloader.ingestion.guess.options import Option, Undecided, offer, other_way, scalars_left_out, spelt_out
from zarrloader.ingestion.guess.overlaps import refuse_overlaps
from zarrloader.ingestion.guess.proposal import Omission, Proposal, field_name
from zarrloader.ingestion.guess.templates import Templater
from zarrloader.ingestion.patterns import OPTIONAL, file_patterns
from zarrloader.ingestion.plan.pairing import NoPartner, pair_fields
from zarrloader.ingestion.plan.plan import Plan
from zarrloader.ingestion.plan.planner import make_plan
from zarrloader.ingestion.plan.reading import Reading
from zarrloader.ingestion.plan.scattered import without_other_variables
from zarrloader.ingestion.plan.taken import named_fields
from zarrloader.ingestion.plan.volumes import check_volumes, is_of_volumes
from zarrloader.ingestion.recipe import MAIN, Axis
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.whole_files import AUDIO, IMAGE
from zarrloader.store.store import Store
from zarrloader.text import listing, natural_bytes

_NUMBER = re.compile("[0-9]+")
_MOST_OPTIONS = 12
#: In a larger collection, the readings that are only mentioned are tried on the files with the first numbers.
_MOST_FILES_TRIED, _NUMBERS_TRIED = 1000, 20
#: A command that names more fields than this is of no use to anyone.
_MOST_FIELDS_NAMED = 40


class _Settled(NamedTuple):
    """A proposal, with all that it left open decided."""

    request: IngestRequest
    reading: Reading
    shortfall: Shortfall | None

    def pinned(self) -> IngestRequest:
        """The request with its fields and folders named, so that nothing is recognised anew."""
        if self.request.recipe.fields:
            return self.request
        return self.request.with_recipe(fields=named_fields(self.reading), path_fields=self.reading.recipe.path_fields)


def guess_reading(inventory: Inventory, request: IngestRequest, base: Store | None) -> Reading:
    """``base`` is the store that is appended to. Its recipe has settled the layout, so nothing is proposed."""
    if (narrowed := without_other_variables(inventory, request.recipe)) is not inventory:
        if all(file.source.url in narrowed.held for file in narrowed.files):
            raise NoRows("None of the new files has a variable that a --field names.")
        inventory, request = narrowed, request.with_recipe(shared_files=request.recipe.shared_files or ())
    if base is not None:
        return complete(inventory, request, base)
    if not request.recipe.fields:
        refuse_overlaps(inventory, request)
    proposals = propose(inventory, request.recipe)
    best, tied = _settle_first(proposals, inventory, request), any(each.unsure for each in proposals)
    chosen, others = _as_options(best, proposals, tied, inventory, request)
    if best.shortfall:
        anyway = Option(f"without {best.shortfall.omission.name}", spelt_out(best.pinned(), best.reading))
        remedies = _that_run(_remedy(best, best.shortfall.omission), inventory)
        raise Undecided(f"{best.shortfall.problem} Choose a reading:", _distinct([*remedies, *others, anyway]))
    in_doubt = not (request.recipe.fields or request.recipe.axes) and best.reading.reasons[-1].confidence == "unsure"
    if others and (tied or in_doubt):
        # People take the first, and one that merges splits would let test rows be trained on.
        options = sorted([chosen, *others], key=lambda option: not option.has_splits)
        raise Undecided("The sources can be read in more than one way. Choose one:", options)

    notices = (
        [offer("The sources are read with", [chosen], already_written=True)] if _was_guessed(best, request) else []
    )
    if others:
        notices.append(offer("If that is not what they hold, they can also be read with", others, already_written=True))
    return replace(best.reading, notices=(*best.reading.notices, *notices))


def _settle_first(proposals: Sequence[Proposal], inventory: Inventory, request: IngestRequest) -> _Settled:
    """If it does not work, the error has the ways on, and the other proposals."""
    proposal, *rivals = proposals
    try:
        best = _settle(proposal, inventory, request)
        if rivals and len(best.reading.cohorts) > 1:  # where files do not fit together, a rival may be the remedy
            check_volumes(best.reading, request, None)  # it knows better why volumes do not
            make_plan(best.reading, None)
    except SourceError as error:
        if type(error) not in (SourceError, NoRows, NoPartner, UnevenDepths, Undecided):  # such as a damaged file
            raise
        if not (others := [*_ways_on(error, proposal, inventory, request), *_options_of(rivals, inventory, request)]):
            raise
        if isinstance(error, Undecided):
            raise Undecided(error.heading, _distinct([*error.options, *others])) from error
        raise Undecided(f"{error}\nThe sources can also be read with", _distinct(others)) from error
    if unmatched := [name for name in request.recipe.fields if name not in best.reading.variable_fields]:
        raise SourceError(f"--field {unmatched[0]}={request.recipe.fields[unmatched[0]]} matches nothing. Correct it.")
    return best


def _as_options(
    best: _Settled, proposals: Sequence[Proposal], tied: bool, inventory: Inventory, request: IngestRequest
) -> tuple[Option, list[Option]]:
    """The command for the first proposal, and those for the other readings that work."""
    proposal, *rivals = proposals
    basis = best.pinned() if tied else best.request
    chosen = Option(
        proposal.description if proposal.features or tied else "these options", spelt_out(basis, best.reading)
    )
    turned = [] if request.recipe.axes else _that_run(other_way(basis, best.reading), inventory)
    if proposal.features:
        turned = [option._replace(description=f"{chosen.description}, and {option.description}") for option in turned]
    return chosen, _distinct(chain(turned, _options_of(rivals, inventory, request)), unlike=chosen)


def scalar_notices(reading: Reading, plan: Plan) -> list[str]:
    """For the single values that the plan keeps neither as fields nor as static variables."""
    if not (scalars := scalars_left_out(replace(reading, skipped=plan.skipped))):
        return []
    return [
        f"Each file has a single value of {listing(scalars, 4)}. To repeat one on all the file's rows, "
        f"add {shlex.join(['--sample-axis', f'{scalars[0]}=none'])}."
    ]


def options_with(inventory: Inventory, further: Sequence[SourceFile], request: IngestRequest) -> list[Option]:
    """The ways to read files that were passed over together with those that were taken."""
    files = sorted((*inventory.files, *further), key=lambda file: [*map(natural_bytes, file.source.name.split("/"))])
    wider, urls = replace(inventory, files=tuple(files)), [file.source.url for file in further]
    request = request.with_recipe(fields={})
    try:
        options = _distinct(_options_of(propose(wider, request.recipe), wider, request, using=set(urls)))
    except SourceError:
        return []
    # A pattern finds its files itself. Otherwise they are read only if they are named as sources.
    sources = (*request.sources, *urls)
    return [
        option
        if file_patterns(option.request.recipe.fields)
        else option._replace(request=replace(option.request, sources=sources))
        for option in options
    ]


def _settle(proposal: Proposal, inventory: Inventory, request: IngestRequest) -> _Settled:
    by_default = not request.recipe.fields
    if proposal.path_fields is not None:
        request = request.with_recipe(path_fields=proposal.path_fields)
    if proposal.fields:
        request = request.with_recipe(fields=proposal.fields)
    pairing = pair_fields(request.recipe.fields, inventory, request.skip_damaged)
    reading = complete(inventory, request, None, tentative=by_default and bool(proposal.fields), pairing=pairing)
    reasons = proposal.reasons + reading.reasons
    if not (by_default and proposal.fields):
        return _Settled(request, replace(reading, reasons=reasons), find_shortfall(reading, ()) if by_default else None)

    # What does not fit is dropped from the proposal, but a value for a whole group is repeated on its rows.
    scalars = scalars_left_out(reading)
    skipped = {name: why for name, why in reading.skipped.items() if name not in scalars}
    shortfall = find_shortfall(replace(reading, skipped=skipped), proposal.omissions)
    if dropped := [name for name in proposal.required if name in skipped]:
        omission = Omission(dropped[0], 0, is_label=False)
        shortfall = Shortfall(f"{proposal.fields[dropped[0]]} would be left out: {skipped[dropped[0]]}.", omission)
    kept = [name for name in (*reading.variable_fields, *scalars) if name in proposal.fields]
    # The few files that an option is tried on may all lack an optional field.
    kept += [name for name, where in proposal.fields.items() if where.endswith(OPTIONAL) and name not in skipped]
    request = request.with_recipe(
        fields={name: proposal.fields[name] for name in kept},
        axes={**reading.recipe.axes, **dict.fromkeys(scalars)},
    )
    del reading  # with many files, two readings at once are the peak of the whole ingest
    if list(request.recipe.fields) != list(proposal.fields):
        pairing = None
    skipped |= {omission.name: "it is not there for each sample" for omission in proposal.omissions}
    reading = complete(inventory, request, None, pairing=pairing)
    return _Settled(request, replace(reading, skipped=skipped, reasons=reasons), shortfall)


def _was_guessed(best: _Settled, request: IngestRequest) -> bool:
    asked, used = request.recipe, best.reading.recipe
    folders = asked.path_fields is None and bool(used.path_fields)
    main = best.reading.cohorts[0].choices[best.reading.variable_fields[0]].example
    axis = not asked.axes and used.axes.get(MAIN, 0) != 0 and not (main.variable.data.elements and not main.shape)
    return used.fields != asked.fields or folders or (axis and not is_of_volumes(best.reading))


def _ways_on(error: SourceError, proposal: Proposal, inventory: Inventory, request: IngestRequest) -> Iterator[Option]:
    """Where samples lack their partners, files lie at different depths, or sounds lie beside pictures."""

    def way(description: str, asked: IngestRequest = request, **changes: Any) -> Iterator[Option]:
        return _options_of([replace(proposal, features=(description,), **changes)], inventory, asked)

    if isinstance(error, NoPartner):
        if error.are_few:
            yield from way("only the complete samples", replace(request, skip_damaged=True))
        fields = proposal.fields or request.recipe.fields
        optional = {name: where + OPTIONAL * (name in error.fields) for name, where in fields.items()}
        yield from way(f"every sample, and missing values in {listing(sorted(error.fields))}", fields=optional)
    elif isinstance(error, UnevenDepths):
        for description, path_fields in error.ways.items():
            yield from way(description, path_fields=path_fields)
    elif len({file.contents.format for file in inventory.files} & {AUDIO, IMAGE}) > 1:
        for kind in (AUDIO, IMAGE):
            own = replace(inventory, files=tuple(file for file in inventory.files if file.contents.format == kind))
            if pattern := Templater.of({"": own.files}, None, ()).pattern([file.source.name for file in own.files]):
                yield from way(f"only the {kind} files", fields={kind: pattern}, path_fields=None)


def _options_of(
    proposals: Sequence[Proposal], inventory: Inventory, request: IngestRequest, using: Collection[str] = ()
) -> Iterator[Option]:
    """The proposals that work, each as its arrays seem to be meant, and the other way. ``using`` are needed URLs."""
    tried = _thinned(inventory) if proposals else inventory
    for proposal in proposals:
        settled = _settle_somehow(proposal, tried, _without_table(request))
        if settled is None or settled.shortfall:
            continue
        if using and not any(source.url in using for source in (*settled.reading.sources, *settled.reading.partners)):
            continue
        explicit = settled.pinned().with_recipe(labels=request.recipe.labels, dtypes=request.recipe.dtypes)
        if len(explicit.recipe.fields) <= _MOST_FIELDS_NAMED:
            yield Option(proposal.description, spelt_out(explicit, settled.reading))
            for turned in [] if request.recipe.axes else _that_run(other_way(explicit, settled.reading), tried):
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


def _that_run(option: Option | None, inventory: Inventory) -> list[Option]:
    with suppress(ZarrloaderError):
        if option:
            make_plan(complete(_thinned(inventory), _without_table(option.request), None), None)
            return [option]
    return []


def _without_table(request: IngestRequest) -> IngestRequest:
    """Joining a large table again for each reading that is only mentioned would take longer than the ingest."""
    return request.with_recipe(labels=(), dtypes={}) if request.recipe.labels else request


def _thinned(inventory: Inventory) -> Inventory:
    """Files that pair have the same number, so they stay together. Each top folder gives one number too."""
    if len(inventory.files) <= _MOST_FILES_TRIED:
        return inventory
    names = [source.name for source, _ in inventory.files]
    numbers = [(_NUMBER.findall(name.rpartition(".")[0]) or [""])[-1] for name in names]
    of_top_folders = {name.partition("/")[0] if "/" in name else "": n for name, n in zip(names, numbers)}
    first = {*list(dict.fromkeys(numbers))[:_NUMBERS_TRIED], *list(of_top_folders.values())[:_NUMBERS_TRIED]}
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


def _remedy(best: _Settled, omission: Omission) -> Option | None:
    """A way to take what would be left out."""
    if scalars := scalars_left_out(best.reading):
        repeated = best.request.with_recipe(axes={**best.reading.recipe.axes, **dict.fromkeys(scalars)})
        return Option(f"one {omission.name} for all the rows of a file", repeated)
    if omission.where:
        alone = {field_name(omission.name.rpartition("/")[2], ()): omission.where}
        return Option(f"{omission.name} alone", best.request.with_recipe(fields=alone, axes={}))
    return None
