"""The position by itself, driven as each framework drives it, against a model of what the docs promise."""

import copy
import pickle
from itertools import islice

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.loader.counting import BATCH, CountingSource
from zarrloader.adapters.keras_passes import KerasPasses
from zarrloader.loader.position import EpochPosition, LoaderPosition

epochs = st.integers(0, 4)
counts = st.integers(1, 6)


class Model:
    """Three plain answers: where a new pass begins, where a checkpoint resumes, and which epoch it is."""

    def __init__(self, rows):
        self.rows = rows
        self.go_to(0, 0)

    def go_to(self, epoch, row):
        self.next_pass = self.checkpoint = (epoch, row)
        self.epoch = epoch

    def batches(self):
        epoch, first = self.next_pass
        return [(epoch, row) for row in range(first, self.rows, BATCH)]

    def after(self, count):
        epoch, first = self.next_pass
        return epoch, min(self.rows, first + count * BATCH)

    def finish(self):
        self.go_to(self.next_pass[0] + 1, 0)

    def ask(self, count):
        """A consumer asks so often and goes away. Returns what it got."""
        batches = self.batches()
        if count > len(batches):
            self.finish()
            return batches
        self.epoch = self.next_pass[0]
        self.checkpoint = self.after(count)
        if count == len(batches):
            self.next_pass = (self.epoch + 1, 0)
        return batches[:count]

    def set_epoch(self, epoch):
        inside_it = epoch == self.epoch == self.next_pass[0] == self.checkpoint[0]
        if not inside_it:
            self.go_to(epoch, 0)


class Frameworks(RuleBasedStateMachine):
    @initialize(rows=st.sampled_from([2, 6, 7, 14]))
    def start(self, rows):
        self.source = CountingSource(rows)
        self.model = Model(rows)

    @property
    def position(self):
        return self.source.position

    @invariant()
    def agrees_with_the_model(self):
        assert self.position.upcoming == self.model.next_pass
        assert self.source.checkpoint() == self.model.checkpoint
        assert self.position.epoch == self.model.epoch

    @rule()
    def plain_loop(self):
        assert list(self.source.iterate()) == self.model.batches()
        self.model.finish()

    @rule(count=counts)
    def plain_loop_with_a_break(self, count):
        assert list(islice(self.source.iterate(), count)) == self.model.ask(count)

    @rule(epoch=epochs)
    def set_epoch(self, epoch):
        self.position.set_epoch(epoch)
        self.model.set_epoch(epoch)

    @rule(epoch=epochs, rows_left=st.sampled_from([0, 1, BATCH, BATCH + 1, 9, 14]))
    def load_a_state(self, epoch, rows_left):
        row = max(0, self.model.rows - rows_left)
        self.position.load(b"", EpochPosition(epoch, row))
        self.model.go_to(epoch, row)

    @rule(epoch=epochs)
    def an_old_iterator_goes_on_after_a_jump(self, epoch):
        batches = self.source.iterate()
        next(batches, None)
        self.position.jump(EpochPosition(epoch, 0))
        list(batches)
        self.model.go_to(epoch, 0)

    @rule()
    def torch_moves_it_to_shared_memory_during_a_pass(self):
        batches = self.source.iterate()
        seen = list(islice(batches, 1))
        self.position.move_to(np.empty_like(self.position.memory))
        assert seen + list(batches) == self.model.batches()
        self.model.finish()

    @rule(trained=counts)
    def a_data_loader_worker_fetches_two_ahead(self, trained):
        worker = CountingSource(self.model.rows, copy.copy(self.position))  # another object, in the same memory
        left, expected = len(self.model.batches()), self.model.after(trained)
        assert list(islice(worker.iterate(), trained + 2)) == self.model.ask(trained + 2)
        if trained < left:
            assert self.source.checkpoint(consumed=trained) == expected

    @rule()
    def a_stateful_data_loader_resumes_in_a_new_process(self):
        saved = self.source.checkpoint()
        self.source = CountingSource(self.model.rows)
        self.position.load(b"", saved)
        self.model.go_to(*self.model.checkpoint)

    @rule()
    def it_is_pickled(self):
        self.source = pickle.loads(pickle.dumps(self.source))

    @rule(fit_epochs=st.integers(1, 3))
    def lightning_sets_the_epoch_and_counts_without_exhausting(self, fit_epochs):
        first, length = self.model.next_pass[0], self.source.pass_length()
        for epoch in range(first, first + fit_epochs):
            self.position.set_epoch(epoch)
            self.model.set_epoch(epoch)
            assert list(islice(self.source.iterate(), length)) == self.model.ask(length)

    @rule()
    def tf_data_takes_the_cardinality(self):
        length, seen = self.source.pass_length(), []
        for batch in self.source.iterate():
            seen.append(batch)
            if len(seen) == length:
                self.position.end_if_handed_all()
                break
        assert seen == self.model.batches()
        self.model.finish()

    def keras_builds(self, peek, inside_hooks):
        """TensorFlow peeks outside any epoch and the other backends inside one. Then fit resets."""
        passes = KerasPasses(self.source, None)
        if inside_hooks:
            passes.epoch_begins()
        for _ in range(min(peek, passes.count_batches())):
            passes.next_batch()
        passes.epoch_ends()
        if not self.model.batches():
            self.model.finish()
        return passes

    @rule(peek=st.integers(1, 2), inside_hooks=st.booleans(), fit_epochs=st.integers(1, 2))
    def keras_fits(self, peek, inside_hooks, fit_epochs):
        passes = self.keras_builds(peek, inside_hooks)
        for _ in range(fit_epochs):
            passes.epoch_begins()
            assert [passes.next_batch() for _ in range(passes.count_batches())] == self.model.batches()
            passes.epoch_ends()
            self.model.finish()

    @rule(peek=st.integers(1, 2), trained=st.integers(0, 4), ahead=st.integers(1, 2))
    def keras_trains_on_fewer_than_it_fetched(self, peek, trained, ahead):
        passes = self.keras_builds(peek, inside_hooks=False)
        passes.training_is_confirmed = True
        passes.epoch_begins()
        length = passes.count_batches()
        fetched = min(length, trained + ahead)
        trained = min(trained, fetched - 1)
        expected = self.model.after(trained)
        # The adapter asks once more after the last batch, to end the pass.
        asks = fetched + 1 if fetched == length else fetched
        assert [passes.next_batch() for _ in range(fetched)] == self.model.ask(asks)
        for _ in range(trained):
            self.position.confirm_trained(1)
        self.model.checkpoint = expected


TestFrameworks = Frameworks.TestCase
TestFrameworks.settings = settings(max_examples=400, stateful_step_count=25)


def test_only_passes_that_were_cut_short_count_as_restarts():
    source = CountingSource(9)
    for restarts in range(3):
        next(source.iterate())
        assert source.position.restarts == restarts
    source.position.set_epoch(0)
    assert source.position.restarts == 0
    list(source.iterate())
    source.iterate()
    source.iterate()
    assert source.position.restarts == 0


def test_a_loaded_state_and_the_announcement_reach_whoever_shares_the_memory():
    position = LoaderPosition(state_bytes=16)
    worker = copy.copy(position)
    position.load(b"a longer state", EpochPosition(1, 2))
    position.load(b"a state", EpochPosition(3, 4))
    assert (worker.states_loaded, worker.loaded_state, worker.upcoming) == (2, b"a state", (3, 4))
    assert worker.claim_announcement() and not position.claim_announcement()
