"""Chooses among the proposals for reading the sources, and offers the others as commands. ``prepare`` calls it.

The likeliest proposal is worked out in full. If it fails, leaves out something that matters, or rests on an unsure
rule, the ingest stops with ``Undecided``. Every alternative is planned before it is printed, so that the command works.
"""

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
from zarrloader.ingestion.guess.arrangements import propose
from zarrloader.ingestion.guess.completion import NoRows, complete
from zarrloader.ingestion.guess.levels import UnevenDepths
from zarrloader.ingestion.guess.omissions import SeriousOmission, find_serious_omission
from zarrloader.ingestion.guess.overlaps import refuse_overlaps
from zarrloader.ingestion.guess.pattern_maker import PatternMaker
from zarrloader.ingestion.guess.proposal import Omission, Proposal, field_name
from zarrloader.ingestion.guess.suggestions import (
    Suggestion,
    Undecided,
    offer,
    scalars_left_out,
    spelt_out,
    with_other_sample_axis,
)
from zarrloader.ingestion.patterns import OPTIONAL, file_patterns
from zarrloader.ingestion.plan.interpretation import Interpretation
from zarrloader.ingestion.plan.pairing import NoPartner, pair_fields
from zarrloader.ingestion.plan.plan import Plan
from zarrloader.ingestion.plan.planner import make_plan
from zarrloader.ingestion.plan.separate_files import without_other_variables
from zarrloader.ingestion.plan.taken import named_fields
from zarrloader.ingestion.plan.volumes import check_volumes, is_of_volumes
from zarrloader.ingestion.recipe import MAIN, Axis
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.whole_files import AUDIO, IMAGE
from zarrloader.store.store import Store
from zarrloader.text import listing, natural_bytes

_NUMBER = re.compile("[0-9]+")
_MOST_SUGGESTIONS = 12
#: With more files than the first figure, alternatives are tried only on the files that have the first few numbers.
_MOST_FILES_TRIED, _NUMBERS_TRIED = 1000, 20
#: A command with more ``--field`` options than this would be too long to use, so it is not offered.
_MOST_FIELDS_NAMED = 40


class _TriedProposal(NamedTuple):
    """A proposal that has been worked out: the request that it leads to, the interpretation, and
    any serious omission.
    """

    request: IngestRequest
    interpretation: Interpretation
    serious: SeriousOmission | None

    def pinned(self) -> IngestRequest:
        """Return the request with its fields and folder levels spelt out, so that running it guesses none of them
        again.
        """
        if self.request.recipe.fields:
            return self.request
        return self.request.with_recipe(
            fields=named_fields(self.interpretation), path_fields=self.interpretation.recipe.path_fields
        )


def guess_interpretation(inventory: Inventory, request: IngestRequest, base: Store | None) -> Interpretation:
    """Decide how to read the sources. An append proposes nothing new, because the store's recipe has decided."""
    if (narrowed := without_other_variables(inventory, request.recipe)) is not inventory:
        if all(file.source.url in narrowed.already_stored for file in narrowed.files):
            raise NoRows("None of the new files has a variable that a --field names.")
        inventory, request = narrowed, request.with_recipe(shared_files=request.recipe.shared_files or ())
    if base is not None:
        return complete(inventory, request, base)
    if not request.recipe.fields:
        refuse_overlaps(inventory, request)
    proposals = propose(inventory, request.recipe)
    best, tied = _try_first(proposals, inventory, request), any(each.unsure for each in proposals)
    chosen, others = _as_suggestions(best, proposals, tied, inventory, request)
    if best.serious:
        anyway = Suggestion(f"without {best.serious.omission.name}", spelt_out(best.pinned(), best.interpretation))
        remedies = _if_it_plans(_remedy(best, best.serious.omission), inventory)
        raise Undecided(f"{best.serious.problem} Choose a reading:", _distinct([*remedies, *others, anyway]))
    in_doubt = (
        not (request.recipe.fields or request.recipe.axes) and best.interpretation.reasons[-1].confidence == "unsure"
    )
    if others and (tied or in_doubt):
        # People take the first command. If that merged the splits, test rows would be trained on.
        suggestions = sorted([chosen, *others], key=lambda suggestion: not suggestion.has_splits)
        raise Undecided("The sources can be read in more than one way. Choose one:", suggestions)

    notices = (
        [offer("The sources are read with", [chosen], already_written=True)] if _was_guessed(best, request) else []
    )
    if others:
        notices.append(offer("If that is not what they hold, they can also be read with", others, already_written=True))
    return replace(best.interpretation, notices=(*best.interpretation.notices, *notices))


def _try_first(proposals: Sequence[Proposal], inventory: Inventory, request: IngestRequest) -> _TriedProposal:
    """Work out the first proposal.

    If that fails, add commands for remedies and for the other proposals to the error.
    """
    proposal, *rivals = proposals
    try:
        best = _try_proposal(proposal, inventory, request)
        if (
            rivals and len(best.interpretation.cohorts) > 1
        ):  # if the files do not fit together, another proposal may be the remedy
            check_volumes(best.interpretation, request, None)  # for volumes, this gives a better message than the plan
            make_plan(best.interpretation, None)
    except SourceError as error:
        # no other proposal would help a damaged file
        if type(error) not in (SourceError, NoRows, NoPartner, UnevenDepths, Undecided):
            raise
        if request.recipe.labels:  # the error may be about the tables, which suggestions are otherwise tried without
            rivals = [rival for rival in rivals if _try_with_any_axis(rival, inventory, request)]
        if not (
            others := [
                *_remedies_for(error, proposal, inventory, request),
                *_suggestions_for(rivals, inventory, request),
            ]
        ):
            raise
        if isinstance(error, Undecided):
            raise Undecided(error.heading, _distinct([*error.suggestions, *others])) from error
        raise Undecided(f"{error}\nThe sources can also be read with", _distinct(others)) from error
    if unmatched := [name for name in request.recipe.fields if name not in best.interpretation.variable_fields]:
        raise SourceError(f"--field {unmatched[0]}={request.recipe.fields[unmatched[0]]} matches nothing. Correct it.")
    return best


def _as_suggestions(
    best: _TriedProposal, proposals: Sequence[Proposal], tied: bool, inventory: Inventory, request: IngestRequest
) -> tuple[Suggestion, list[Suggestion]]:
    """Return the command for the first proposal, and the commands for the other interpretations that work."""
    proposal, *rivals = proposals
    basis = best.pinned() if tied else best.request
    chosen = Suggestion(
        proposal.description if proposal.phrases or tied else "these options", spelt_out(basis, best.interpretation)
    )
    turned = [] if request.recipe.axes else _if_it_plans(with_other_sample_axis(basis, best.interpretation), inventory)
    if proposal.phrases:
        turned = [
            suggestion._replace(description=f"{chosen.description}, and {suggestion.description}")
            for suggestion in turned
        ]
    return chosen, _distinct(chain(turned, _suggestions_for(rivals, inventory, request)), unlike=chosen)


def scalar_notices(interpretation: Interpretation, plan: Plan) -> list[str]:
    """Return a notice about variables with one value in each file that are stored neither as fields nor as static."""
    if not (scalars := scalars_left_out(replace(interpretation, skipped=plan.skipped))):
        return []
    return [
        f"Each file has a single value of {listing(scalars, 4)}. To repeat one on all the file's rows, "
        f"add {shlex.join(['--sample-axis', f'{scalars[0]}=none'])}."
    ]


def suggestions_with(inventory: Inventory, further: Sequence[SourceFile], request: IngestRequest) -> list[Suggestion]:
    """Return the commands that would read the ``further`` files along with the inventory's. The audit prints them."""
    files = sorted((*inventory.files, *further), key=lambda file: [*map(natural_bytes, file.source.name.split("/"))])
    wider, urls = replace(inventory, files=tuple(files)), [file.source.url for file in further]
    request = request.with_recipe(fields={})
    try:
        suggestions = _distinct(_suggestions_for(propose(wider, request.recipe), wider, request, using=set(urls)))
    except SourceError:
        return []
    # A pattern finds its files itself. Otherwise they are read only if they are named as sources.
    sources = (*request.sources, *urls)
    return [
        suggestion
        if file_patterns(suggestion.request.recipe.fields)
        else suggestion._replace(request=replace(suggestion.request, sources=sources))
        for suggestion in suggestions
    ]


def _try_proposal(proposal: Proposal, inventory: Inventory, request: IngestRequest) -> _TriedProposal:
    """Work out one proposal. Proposed fields that do not fit are dropped, and the rest is then interpreted again."""
    by_default = not request.recipe.fields
    if levels_are_proposed := proposal.path_fields is not None:
        request = request.with_recipe(path_fields=proposal.path_fields)
    if proposal.fields:
        request = request.with_recipe(fields=proposal.fields)
    pairing = pair_fields(request.recipe, inventory, request.skip_damaged)
    tentative = by_default and bool(proposal.fields)
    interpretation = complete(inventory, request, None, tentative, pairing, levels_are_proposed)
    reasons = proposal.reasons + interpretation.reasons
    if not (by_default and proposal.fields):
        return _TriedProposal(
            request,
            replace(interpretation, reasons=reasons),
            find_serious_omission(interpretation, ()) if by_default else None,
        )

    # A variable that does not fit is dropped, except that a single value for a group is repeated on its rows.
    scalars = [name for name in scalars_left_out(interpretation) if not _is_a_fixed_coordinate(name, interpretation)]
    skipped = {name: why for name, why in interpretation.skipped.items() if name not in scalars}
    serious = find_serious_omission(replace(interpretation, skipped=skipped), proposal.omissions)
    if dropped := [name for name in proposal.required if name in skipped]:
        omission = Omission(dropped[0], 0, is_label=False)
        serious = SeriousOmission(f"{proposal.fields[dropped[0]]} would be left out: {skipped[dropped[0]]}.", omission)
    kept = [name for name in (*interpretation.variable_fields, *scalars) if name in proposal.fields]
    # An optional field stays even if it was not found, as the few files that a suggestion is tried on may all lack it.
    kept += [name for name, where in proposal.fields.items() if where.endswith(OPTIONAL) and name not in skipped]
    request = request.with_recipe(
        fields={name: proposal.fields[name] for name in kept},
        axes={**interpretation.recipe.axes, **dict.fromkeys(scalars)},
    )
    del interpretation  # with many files, holding two would be the ingest's peak of memory
    if list(request.recipe.fields) != list(proposal.fields):
        pairing = None
    skipped |= {omission.name: "it is not there for each sample" for omission in proposal.omissions}
    interpretation = complete(inventory, request, None, pairing=pairing, levels_are_proposed=levels_are_proposed)
    return _TriedProposal(request, replace(interpretation, skipped=skipped, reasons=reasons), serious)


def _is_a_fixed_coordinate(name: str, interpretation: Interpretation) -> bool:
    """Whether a variable is the coordinate of an axis, and the same in every group. The grid keeps such a one."""
    variables = [group.variables[name] for group, _ in interpretation.groups]
    return all(each.is_coordinate and each.dimensions == variables[0].dimensions for each in variables)


def _was_guessed(best: _TriedProposal, request: IngestRequest) -> bool:
    """Whether anything was guessed that the user should be shown as a command."""
    asked, used = request.recipe, best.interpretation.recipe
    folders = asked.path_fields is None and bool(used.path_fields)
    main = best.interpretation.cohorts[0].choices[best.interpretation.variable_fields[0]].example
    axis = not asked.axes and used.axes.get(MAIN, 0) != 0 and not (main.variable.data.elements and not main.shape)
    return used.fields != asked.fields or folders or (axis and not is_of_volumes(best.interpretation))


def _remedies_for(
    error: SourceError, proposal: Proposal, inventory: Inventory, request: IngestRequest
) -> Iterator[Suggestion]:
    """Suggest commands for three errors: samples without partners, files at different depths, and sounds among
    pictures.
    """

    def way(description: str, asked: IngestRequest = request, **changes: Any) -> Iterator[Suggestion]:
        return _suggestions_for([replace(proposal, phrases=(description,), **changes)], inventory, asked)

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
            if pattern := PatternMaker.of({"": own.files}, None, ()).pattern([file.source.name for file in own.files]):
                yield from way(f"only the {kind} files", fields={kind: pattern}, path_fields=None)


def _suggestions_for(
    proposals: Sequence[Proposal], inventory: Inventory, request: IngestRequest, using: Collection[str] = ()
) -> Iterator[Suggestion]:
    """Yield a command for each proposal that can be planned, and one for the same with the other sample axis.

    If ``using`` has any URLs, a proposal counts only if it reads one of those files.
    """
    tried = _subset_to_try(inventory) if proposals else inventory
    for proposal in proposals:
        settled = _try_with_any_axis(proposal, tried, _without_table(request))
        if settled is None or settled.serious:
            continue
        if using and not any(
            source.url in using for source in (*settled.interpretation.sources, *settled.interpretation.partners)
        ):
            continue
        explicit = settled.pinned().with_recipe(labels=request.recipe.labels, dtypes=request.recipe.dtypes)
        if len(explicit.recipe.fields) <= _MOST_FIELDS_NAMED:
            yield Suggestion(proposal.description, spelt_out(explicit, settled.interpretation))
            for turned in (
                []
                if request.recipe.axes
                else _if_it_plans(with_other_sample_axis(explicit, settled.interpretation), tried)
            ):
                yield Suggestion(f"the same, with {turned.description}", turned.request)


def _try_with_any_axis(proposal: Proposal, inventory: Inventory, request: IngestRequest) -> _TriedProposal | None:
    """Work out and plan a proposal. If the guessed sample axis fails, try axis 0, and then one sample for each file."""
    answers: list[Mapping[str, Axis]] = [request.recipe.axes] if request.recipe.axes else [{}, {MAIN: 0}, {MAIN: None}]
    for axes in answers:
        with suppress(ZarrloaderError):
            settled = _try_proposal(proposal, inventory, request.with_recipe(axes=axes))
            make_plan(settled.interpretation, None)
            return settled
    return None


def _if_it_plans(suggestion: Suggestion | None, inventory: Inventory) -> list[Suggestion]:
    """Return a list with the suggestion if its request can be planned, and otherwise an empty list."""
    with suppress(ZarrloaderError):
        if suggestion:
            make_plan(complete(_subset_to_try(inventory), _without_table(suggestion.request), None), None)
            return [suggestion]
    return []


def _without_table(request: IngestRequest) -> IngestRequest:
    """Drop the label tables. Joining a large one again for each alternative would take longer than the ingest."""
    return request.with_recipe(labels=(), dtypes={}) if request.recipe.labels else request


def _subset_to_try(inventory: Inventory) -> Inventory:
    """Pick a few files of a large inventory by the last number in their names, so that files which pair stay together.

    The subset has the first few numbers, and one number from each of the first few top folders.
    """
    if len(inventory.files) <= _MOST_FILES_TRIED:
        return inventory
    names = [source.name for source, _ in inventory.files]
    numbers = [(_NUMBER.findall(name.rpartition(".")[0]) or [""])[-1] for name in names]
    of_top_folders = {name.partition("/")[0] if "/" in name else "": n for name, n in zip(names, numbers)}
    first = {*list(dict.fromkeys(numbers))[:_NUMBERS_TRIED], *list(of_top_folders.values())[:_NUMBERS_TRIED]}
    return replace(inventory, files=tuple(file for file, number in zip(inventory.files, numbers) if number in first))


def _distinct(suggestions: Iterable[Suggestion], unlike: Suggestion | None = None) -> list[Suggestion]:
    """Drop the suggestions that repeat an earlier command or that of ``unlike``, and keep only the first few."""
    seen = {unlike.request.command()} if unlike else set()
    distinct = []
    for suggestion in suggestions:
        if (command := suggestion.request.command()) not in seen:
            seen.add(command)
            distinct.append(suggestion)
        if len(distinct) == _MOST_SUGGESTIONS:
            break
    return distinct


def _remedy(best: _TriedProposal, omission: Omission) -> Suggestion | None:
    """Suggest a command that takes the variable which would be left out."""
    if scalars := scalars_left_out(best.interpretation):
        repeated = best.request.with_recipe(axes={**best.interpretation.recipe.axes, **dict.fromkeys(scalars)})
        return Suggestion(f"one {omission.name} for all the rows of a file", repeated)
    if omission.where:
        alone = {field_name(omission.name.rpartition("/")[2], ()): omission.where}
        return Suggestion(f"{omission.name} alone", best.request.with_recipe(fields=alone, axes={}))
    return None
