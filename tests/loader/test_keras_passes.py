"""Keras's calls, replayed without Keras. The state machine in test_position.py covers whole fits.

This file is not in tests/adapters, because that folder is skipped where the frameworks are missing.
"""

from tests.loader.counting import CountingSource
from zarrloader.adapters.keras_passes import KerasPasses
from zarrloader.loader.position import EpochPosition


def after_reset(source):
    passes = KerasPasses(source, None)
    passes.epoch_ends()
    return passes


def test_hooks_without_a_new_iterator_go_on_through_the_pass():
    passes, seen = after_reset(CountingSource(12)), []
    for keras_epoch in range(3):
        passes.epoch_begins()
        if keras_epoch == 0:
            passes.count_batches()
        seen += [passes.next_batch(), passes.next_batch()]
        passes.epoch_ends()
    assert seen == [(0, 0), (0, 3), (0, 6), (0, 9), (1, 0), (1, 3)]


def test_counting_without_a_hook_does_not_restart_the_pass():
    passes = after_reset(CountingSource(12))
    passes.epoch_begins()
    passes.count_batches()
    passes.next_batch()
    passes.count_batches()
    assert passes.next_batch() == (0, 3)


def test_only_a_starting_epoch_learns_that_it_is_shorter():
    source = CountingSource(12)
    source.position.jump(EpochPosition(5, 9))
    passes = after_reset(source)
    assert passes.count_batches() == 4
    passes.epoch_begins()
    assert passes.count_batches() == 1


def test_a_peek_past_the_only_batch_left_loses_nothing():
    source = CountingSource(12)
    source.position.jump(EpochPosition(5, 9))
    passes = KerasPasses(source, None)
    passes.count_batches()
    assert [passes.next_batch(), passes.next_batch()] == [(5, 9), (5, 9)]
    passes.epoch_ends()
    assert source.position.upcoming == (5, 9)
