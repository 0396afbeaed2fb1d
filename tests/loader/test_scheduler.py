"""The scheduler without threads: the test plays the workers, and chooses which task finishes next."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zarrloader.loader.scheduler import CollateTask, GatherTask, PlanTask, ReadTask, Scheduler

DEPTH, READS = 3, 2


class Broken(Exception):
    pass


class Simulation:
    """Rows are numbered on through all passes. ``fails`` is a kind of task and a row that breaks it."""

    def __init__(self, windows, groups, choose=lambda count: 0, fails=(None, None)):
        self.scheduler = Scheduler(itertools.cycle([[size] for size in groups]), DEPTH, buffers=2)
        self.windows = itertools.cycle([(size, number == len(windows)) for number, size in enumerate(windows, 1)])
        self.choose, self.fails = choose, fails
        self.pending, self.planned_rows = [], 0
        self.buffers, self.reads_done = {}, {}

    def rows_of(self, task):
        if isinstance(task, CollateTask):
            return list(itertools.chain(*task.group.parts))
        if isinstance(task, GatherTask):
            assert self.buffers[task.window.buffer] is task.window.plan, "the buffer was reused too soon"
            assert self.reads_done[task.window.buffer] == READS, "gathered before it was read"
            return task.window.plan[task.start : task.stop]
        return task.window.plan

    def finish_one(self):
        assert self.pending, "the consumer would wait for ever"
        assert sum(isinstance(task, PlanTask) for task in self.pending) <= 1
        task, scheduler = self.pending.pop(self.choose(len(self.pending))), self.scheduler
        if isinstance(task, PlanTask):
            size, ends_pass = next(self.windows)
            rows = list(range(self.planned_rows, self.planned_rows + size))
            self.planned_rows += size
            self.buffers[task.buffer], self.reads_done[task.buffer] = rows, 0
        else:
            rows = self.rows_of(task)

        if type(task) is self.fails[0] and self.fails[1] in rows:
            scheduler.failed(task, Broken(rows[0]))
        elif isinstance(task, PlanTask):
            self.pending += scheduler.planned(task, rows, size, READS, ends_pass)
        elif isinstance(task, ReadTask):
            self.reads_done[task.window.buffer] += 1
            self.pending += scheduler.was_read(task)
        elif isinstance(task, GatherTask):
            collation, tasks = scheduler.gathered(task, rows)
            self.pending += [collation, *tasks] if collation else tasks
        else:
            scheduler.collated(task, [rows])

    def take(self):
        self.pending += self.scheduler.ask()
        while not self.scheduler.ready:
            if self.scheduler.obstacle:
                raise self.scheduler.obstacle
            self.finish_one()
        (batch,), tasks = self.scheduler.take()
        self.pending += tasks
        return batch

    def idle(self):
        while self.pending:
            self.finish_one()


@st.composite
def passes(draw):
    """The same rows, cut into windows and into groups."""
    rows = draw(st.integers(2, 40))

    def cut():
        edges = [0, *sorted(draw(st.sets(st.integers(1, rows - 1), max_size=8))), rows]
        return [stop - start for start, stop in itertools.pairwise(edges)]

    return cut(), cut()


@given(passes(), st.randoms(use_true_random=False))
def test_groups_come_in_order_whichever_task_finishes_first(cuts, random):
    windows, groups = cuts
    simulation, batches = Simulation(windows, groups, random.randrange), []
    for _ in range(3):
        simulation.scheduler.begin_pass()
        for _ in groups:
            batches.append(simulation.take())
            if random.random() < 0.3:
                simulation.idle()
    assert list(map(len, batches)) == groups * 3
    assert list(itertools.chain(*batches)) == list(range(3 * sum(groups)))


@pytest.mark.parametrize("kind", [PlanTask, ReadTask, GatherTask, CollateTask])
@given(passes(), st.randoms(use_true_random=False))
def test_an_error_arrives_after_every_group_before_it(kind, cuts, random):
    windows, groups = cuts
    simulation, taken = Simulation(windows, groups, random.randrange, (kind, random.randrange(sum(groups)))), 0
    simulation.scheduler.begin_pass()
    with pytest.raises(Broken) as error:
        for _ in groups:
            taken += len(simulation.take())
    (first_lost_row,) = error.value.args
    assert taken == max(start for start in [0, *itertools.accumulate(groups)] if start <= first_lost_row)


def test_an_idle_consumer_bounds_the_work_ahead():
    simulation = Simulation([10] * 10, [1] * 100)
    simulation.scheduler.begin_pass()
    simulation.take()
    simulation.idle()
    assert simulation.planned_rows == 20
    ready = 0
    while simulation.scheduler.ready:
        simulation.scheduler.take()
        ready += 1
    assert 0 < ready <= DEPTH


def rows_planned_beyond(passes, slow_consumer):
    simulation = Simulation([8, 8], [1] * 16, choose=lambda count: count - 1)
    for _ in range(passes):
        simulation.scheduler.begin_pass()
        for _ in range(16):
            simulation.take()
            if slow_consumer:
                simulation.idle()
    simulation.idle()
    return simulation.planned_rows - 16 * passes


def test_it_reads_into_the_next_epoch_only_for_a_consumer_that_is_slow_or_has_come_back():
    assert rows_planned_beyond(1, slow_consumer=False) == 0
    assert rows_planned_beyond(1, slow_consumer=True) > 0
    assert rows_planned_beyond(2, slow_consumer=False) > 0


def test_it_looks_at_most_one_epoch_ahead():
    simulation = Simulation([1], [1])
    for _ in range(2):
        simulation.scheduler.begin_pass()
        simulation.take()
    simulation.idle()
    assert simulation.planned_rows == 3


def test_a_group_of_padding_alone_needs_no_window():
    simulation = Simulation([0], [0])
    simulation.scheduler.begin_pass()
    assert simulation.take() == []
