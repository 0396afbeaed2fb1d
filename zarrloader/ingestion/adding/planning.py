"""``AdditionPlanner``, which works out what an ingest of files adds.

Planning may have to start again: when a file proves damaged and is skipped, or when its values contradict what its
header or its first rows suggested.
"""

from __future__ import annotations

from dataclasses import replace

from zarrloader.errors import DamagedSource, ReadAgain, SourceError
from zarrloader.ingestion.adding.addition import Addition, first_addition, later_addition
from zarrloader.ingestion.adding.copied_files import refuse_copies
from zarrloader.ingestion.adding.new_sources import narrow_to_new
from zarrloader.ingestion.adding.static_files import with_static_files_apart
from zarrloader.ingestion.discover.changes import blaming_changes
from zarrloader.ingestion.discover.headers import read_headers
from zarrloader.ingestion.discover.inventory import Inventory
from zarrloader.ingestion.discover.linked_files import without_linked_files
from zarrloader.ingestion.discover.listing import Listing
from zarrloader.ingestion.guess.completion import NoRows
from zarrloader.ingestion.patterns import SPLIT, file_patterns
from zarrloader.ingestion.plan.matches import NoMatchingFile
from zarrloader.ingestion.prepare import NothingReadable, prepare, skip_or_raise
from zarrloader.ingestion.request import IngestRequest
from zarrloader.store.store import Store
from zarrloader.writing.executors import Executors


class AdditionPlanner:
    """Reads the files' headers, and then gives an ``Addition`` whenever it is asked.

    ``base`` is the store that is appended to, if any. With ``expects_damage``, files that the store has skipped as
    damaged before are read whole.

    Attributes
    ----------
    inventory : Inventory
        Without the sources that have turned out to be damaged so far.
    """

    def __init__(
        self,
        found: Listing,
        request: IngestRequest,
        base: Store | None,
        executors: Executors,
        expects_damage: bool = False,
        quick_survey: bool = True,
    ) -> None:
        self.narrowed = narrowed = None if base is None else narrow_to_new(found, request, base)
        self.request = narrowed.request if narrowed else request
        self.given = narrowed.given if narrowed else found
        self._found, self.base, self.executors = narrowed.listing if narrowed else found, base, executors
        self._suspect = narrowed.stored.record.skipped if narrowed and expects_damage else {}
        #: The request's recipe, amended by what the values have shown so far.
        self._recipe = self.request.recipe
        if found.folders_are_splits and self._recipe.path_fields is None and not file_patterns(self._recipe.fields):
            self._recipe = replace(self._recipe, path_fields=(SPLIT,))
        self.inventory = self._survey(quick_survey)

    def addition(self) -> Addition | None:
        """Plan the ingest. The result is None if an append has no row left to read."""
        addition = self._readable_addition()
        if addition is None and self.narrowed and self.narrowed.changed:
            raise next(iter(self.narrowed.changed.values())).refusal()
        return addition

    def _readable_addition(self) -> Addition | None:
        while True:
            try:
                return self._addition()
            except (NoRows, NothingReadable) as error:
                if self.base is None:
                    raise
                self.inventory = error.inventory if isinstance(error, NothingReadable) else self.inventory
                return None
            except DamagedSource as error:
                self.skip(error)
            except NoMatchingFile as error:
                if self.base is None:
                    raise
                raise SourceError(
                    f"{error} Those are the files that this append adds, and it needs some for every field. If they "
                    "have values for rows that are stored already, ingest everything again with --overwrite."
                ) from None
            except ReadAgain as finding:
                self.amend(finding)
            # The cause may be a column type that was guessed from the first rows alone.
            except SourceError:
                if self.inventory.is_fully_surveyed:
                    raise
                self.survey_all_rows()

    def skip(self, error: DamagedSource) -> None:
        """Continue without a damaged source if the user has allowed that, and otherwise raise the error."""
        self.inventory = skip_or_raise(self.inventory, error, self.request)

    def amend(self, finding: ReadAgain) -> None:
        self._recipe = self._recipe.amended(finding, is_append=self.base is not None)

    def survey_all_rows(self) -> None:
        self.inventory = self._survey(quick_survey=False)

    def _survey(self, quick_survey: bool) -> Inventory:
        found = without_linked_files(
            read_headers(self._found, self.request, self.executors, quick_survey), self.request, self.base
        )
        return with_static_files_apart(found, self.given.passed_over, self.request.recipe, self.base)

    def _addition(self) -> Addition | None:
        if self.base is not None and all(
            file.source.url in self.inventory.already_stored for file in self.inventory.files
        ):
            return None
        prepared = prepare(self.inventory, replace(self.request, recipe=self._recipe), self.base)
        self.inventory = prepared.inventory
        with blaming_changes(prepared.inventory):
            if not self.request.force:
                refuse_copies(prepared.plan, self.request)
            if self.narrowed is None:
                return first_addition(prepared, self.request)
            return later_addition(prepared, self.narrowed, self._suspect)
