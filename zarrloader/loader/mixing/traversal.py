"""Where a mix stands, and from that, where each of its sources does."""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import StateError
from zarrloader.loader.mixing.vocabulary import History
from zarrloader.loader.position import Defaults, Place, Position
from zarrloader.loader.ranks import RankChoice
from zarrloader.loader.split_traversal import SplitTraversal
from zarrloader.loader.traversal import Traversal
from zarrloader.manifest.split_view import SplitView
from zarrloader.sampling.interleaving import ALGORITHM, Interleaving, Sources, Turns
from zarrloader.sampling.keys import derive
from zarrloader.sampling.steps import Last, Steps

#: A source that joined in the middle of an epoch has none of its own for the positions before that.
#: If the mix is sent back there, it counts down from here.
_EPOCHS = 1 << 62
_SEED_DIGITS = 15
_HISTORY_CELLS = 4096


class Standing(NamedTuple):
    """What a state says of one source."""

    version: int
    seed: int
    defaults: int
    #: How many more rows it has given than these weights would have taken from the start.
    lead: int


class Cursor:
    """A source's rows by their count over all its epochs. It is asked in ascending order."""

    def __init__(self, source: SplitTraversal, lead: int) -> None:
        self._source = source
        self._lead = lead
        self._size = source.split.rows
        self._epoch: tuple[int, Any] | None = None
        self._start = 0
        self._window = np.zeros(0, np.int64)

    def rows(self, turns: Array) -> Iterator[tuple[Array, bool]]:
        """Those of each window, and whether that is another than the one before."""
        counts = turns + self._lead
        while len(counts):
            is_new = not 0 <= counts[0] - self._start < len(self._window)
            if is_new:
                self._move_to(int(counts[0]))
            inside = np.searchsorted(counts, self._start + len(self._window))
            yield self._window[counts[:inside] - self._start], is_new
            counts = counts[inside:]

    def _move_to(self, count: int) -> None:
        epoch, position = divmod(count, self._size)
        if self._epoch is None or self._epoch[0] != epoch:
            self._epoch = epoch, self._source.order(epoch % _EPOCHS)
        order = self._epoch[1]
        number = order.window_at(position)
        self._start = epoch * self._size + order.bounds(number)[0]
        self._window = order.window(number)


class MixTraversal(Traversal):
    """Its position's notes are each source's ``Standing``, and then the vocabularies' histories as JSON text."""

    title = "the mix"

    def __init__(
        self,
        sources: Mapping[str, SplitTraversal],
        weights: Sequence[int] | None,
        batch_size: int,
        last: Last,
        rank_choice: RankChoice,
    ) -> None:
        """Without ``weights``, each source has its number of rows."""
        super().__init__(batch_size, last, rank_choice)
        self.names = list(sources)
        self._sources = [source.apart(self.batch_size, rank_choice) for source in sources.values()]
        self._weights = weights
        # The latest, with all that it was made for.
        self._interleaving: tuple[Hashable, Interleaving] | None = None
        self.position = Position(0, None, notes=len(Standing._fields) * len(sources) + _HISTORY_CELLS)
        self._stand([Standing(each.position.version, each.seed, each.position.defaults, 0) for each in self._sources])

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_interleaving": None}

    @property
    def standings(self) -> list[Standing]:
        return list(map(Standing._make, self.position.notes[:-_HISTORY_CELLS].reshape(len(self.names), -1).tolist()))

    def _stand(self, standings: Sequence[Standing]) -> None:
        self.position.notes[:-_HISTORY_CELLS] = np.ravel(standings)

    @property
    def histories(self) -> dict[str, History]:
        """Those of a loaded state, by field."""
        return json.loads(self.position.notes[-_HISTORY_CELLS:].tobytes().rstrip(b"\0") or "{}")

    @property
    def sources(self) -> list[SplitTraversal]:
        """In the versions and with the seeds that a state has set, perhaps in another process."""
        for source, (version, seed, defaults, _) in zip(self._sources, self.standings):
            if source.order_key != (seed, version, defaults):
                source.position.restore(version, seed, Place(0, 0), Defaults(defaults))
        return self._sources

    @property
    def splits(self) -> list[SplitView]:
        return [source.split for source in self.sources]

    @property
    def shuffle(self) -> bool:
        return any(source.shuffle for source in self.sources)

    @property
    def seed(self) -> int:
        return int(derive(ALGORITHM, *(standing.seed for standing in self.standings))[:_SEED_DIGITS], 16)

    @property
    def order_key(self) -> Hashable:
        return self.position.notes.tobytes()

    @property
    def interleaving(self) -> Interleaving:
        sizes = [source.split.rows for source in self.sources]
        purpose = (self.seed, *sizes)
        if self._interleaving is None or self._interleaving[0] != purpose:
            self._interleaving = purpose, Interleaving(self._weights or sizes, sum(sizes), str(self.seed))
        return self._interleaving[1]

    def steps(self, start: int = 0, epoch: int | None = None) -> Steps:
        rank, world_size, _ = self.ranks()
        return Steps(self.interleaving.epoch_rows, start, self.batch_size, rank, world_size, self.last)

    def places_of_sources(self, place: Place) -> list[Place]:
        given = self.interleaving.given_before(*place).tolist()
        return [
            Place(*divmod(count + standing.lead, source.split.rows))
            for source, standing, count in zip(self.sources, self.standings, given)
        ]

    def restore(self, place: Place, sources: Sequence[Standing], histories: Mapping[str, History]) -> None:
        """``sources`` have, in place of a lead, the rows that each has given before ``place``."""
        text, room = json.dumps(histories).encode(), self.position.notes[-_HISTORY_CELLS:].view(np.uint8)
        if len(text) > len(room):
            raise StateError(
                "The state orders too many categorical fields otherwise. List the sources as they were then."
            )
        room[:] = np.frombuffer(text.ljust(len(room), b"\0"), np.uint8)
        self._stand(sources)
        due = self.interleaving.given_before(*place).tolist()
        self._stand([source._replace(lead=source.lead - own) for source, own in zip(sources, due)])
        self.position.jump(place)

    def cursor(self, number: int) -> Cursor:
        return Cursor(self.sources[number], self.standings[number].lead)

    def own_rows(self, epoch: int, steps: Steps) -> Iterator[Array]:
        interleaving = self.interleaving
        cursors = [self.cursor(number) for number in range(len(self.names))]
        turns = [own_turns(interleaving, number, epoch, steps) for number in range(len(cursors))]
        for sources in steps.shares(Sources(interleaving, epoch)):
            rows = np.empty(len(sources), np.int64)
            for number, cursor in enumerate(cursors):
                own = [part for part, _ in cursor.rows(next(turns[number])[0])]
                rows[sources == number] = np.concatenate([rows[:0], *own])
            yield rows


def own_turns(interleaving: Interleaving, source: int, epoch: int, steps: Steps) -> Iterator[tuple[Array, Array]]:
    """For each stretch of a pass: a source's rows for this rank, by their count, and their places in its pass."""
    before = 0
    for turns in steps.shares(Turns(interleaving, epoch, source)):
        own = np.flatnonzero(turns >= 0)
        yield turns[own], before + own
        before += len(turns)
