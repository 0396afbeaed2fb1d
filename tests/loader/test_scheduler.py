"""The scheduler without threads: the test plays the workers, and chooses which task finishes next."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zarrloader.reading.scheduler import CollateTask, Load, LoadPiece, PlanTask, ReadTask, Scheduler

DEPTH, READS, PIECE_ROWS = 3, 2, 3


class Broken(Exception):
    pass


class Simulation:
    """Rows are numbered on through all passes, and take a byte each. ``fails`` is a kind of task and a row."""

    def __init__(self, loads, groups, choose=lambda count: 0, fails=(None, None), memory=20, depth=DEPTH):
        self.scheduler = Scheduler(itertools.cycle([[size] for size in groups]), memory, depth)
        self.loads = itertools.cycle([(size, number == len(loads)) for number, size in enumerate(loads, 1)])
        self.choose, self.fails = choose, fails
        self.pending, self.planned_rows = [], 0
        self.reads_of_row = {}

    def rows_in(self, group):
        rows = [row for content, start, stop in group.parts for row in content[start:stop]]
        assert all(self.reads_of_row.get(row) == READS for row in rows), "handed out before it was read"
        return rows

    def finish_one(self):
        assert self.pending, "the consumer would wait for ever"
        assert sum(isinstance(task, PlanTask) for task in self.pending) <= 1
        task, scheduler = self.pending.pop(self.choose(len(self.pending))), self.scheduler
        if isinstance(task, PlanTask):
            size, ends_pass = next(self.loads)
            rows = list(range(self.planned_rows, self.planned_rows + size))
            self.planned_rows += size
        else:
            rows = task.load.plan if isinstance(task, ReadTask) else self.rows_in(task.group)

        if type(task) is self.fails[0] and self.fails[1] in rows:
            scheduler.failed(task, Broken(rows[0]))
        elif isinstance(task, PlanTask):
            contents = [rows[start : start + PIECE_ROWS] for start in range(0, size, PIECE_ROWS)]
            pieces = [LoadPiece(len(content), len(content), content) for content in contents]
            self.pending += scheduler.planned(Load(rows, pieces, READS, ends_pass))
        elif isinstance(task, ReadTask):
            self.reads_of_row.update({row: self.reads_of_row.get(row, 0) + 1 for row in rows})
            self.pending += scheduler.was_read(task)
        else:
            scheduler.collated(task, [rows])

    def take(self):
        self.pending += self.scheduler.ask()
        while not self.scheduler.ready:
            if self.scheduler.blocking_error:
                raise self.scheduler.blocking_error
            self.finish_one()
        group, tasks = self.scheduler.take()
        self.pending += tasks
        return self.rows_in(group) if group.batches is None else group.batches[0]

    def idle(self):
        while self.pending:
            self.finish_one()


@st.composite
def passes(draw):
    """The same rows, cut into loads and into groups."""
    rows = draw(st.integers(2, 40))

    def cut():
        edges = [0, *sorted(draw(st.sets(st.integers(1, rows - 1), max_size=8))), rows]
        return [stop - start for start, stop in itertools.pairwise(edges)]

    return cut(), cut()


depths = st.sampled_from([0, DEPTH])


@given(passes(), st.randoms(use_true_random=False), st.integers(0, 60), depths)
def test_groups_come_in_order_whichever_task_finishes_first(cuts, random, memory, depth):
    loads, groups = cuts
    simulation, batches = Simulation(loads, groups, random.randrange, memory=memory, depth=depth), []
    for _ in range(3):
        simulation.scheduler.begin_pass()
        for _ in groups:
            batches.append(simulation.take())
            if random.random() < 0.3:
                simulation.idle()
    assert list(map(len, batches)) == groups * 3
    assert list(itertools.chain(*batches)) == list(range(3 * sum(groups)))


@pytest.mark.parametrize("kind", [PlanTask, ReadTask, CollateTask])
@given(passes(), st.randoms(use_true_random=False), st.integers(0, 60), depths)
def test_an_error_arrives_after_every_group_before_it(kind, cuts, random, memory, depth):
    loads, groups = cuts
    fails = (kind, random.randrange(sum(groups)))
    simulation = Simulation(loads, groups, random.randrange, fails, memory, DEPTH if kind is CollateTask else depth)
    simulation.scheduler.begin_pass()
    taken = 0
    with pytest.raises(Broken) as error:
        for _ in groups:
            taken += len(simulation.take())
    (first_lost_row,) = error.value.args
    assert taken == max(start for start in [0, *itertools.accumulate(groups)] if start <= first_lost_row)


@given(st.randoms(use_true_random=False), st.integers(16, 50), depths)
def test_the_rows_from_the_consumers_on_stay_within_the_memory(random, memory, depth):
    simulation = Simulation([10] * 10, [2] * 50, random.randrange, memory=memory, depth=depth)
    simulation.scheduler.begin_pass()
    ahead = []
    for _ in range(30):
        first_in_hand, _ = simulation.take()
        simulation.idle()
        ahead.append(len(simulation.reads_of_row) - first_in_hand)
    assert memory - 2 * PIECE_ROWS <= max(ahead) <= memory


def test_an_idle_consumer_bounds_the_work_ahead():
    simulation = Simulation([10] * 10, [1] * 100)
    simulation.scheduler.begin_pass()
    simulation.take()
    simulation.idle()
    assert (len(simulation.reads_of_row), simulation.planned_rows) == (20, 30)
    ready = 0
    while simulation.scheduler.ready:
        simulation.scheduler.take()
        ready += 1
    assert 0 < ready <= DEPTH


def rows_planned_beyond(passes, slow_consumer):
    simulation = Simulation([8, 8], [1] * 16, depth=0)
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


def test_a_group_without_rows_needs_no_load():
    simulation = Simulation([0], [0])
    simulation.scheduler.begin_pass()
    assert simulation.take() == []
