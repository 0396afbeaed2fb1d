"""A ``BatchSource`` with a real position and no store. Each batch is the place at which it begins."""

from zarrloader.loader.position import EpochPosition, LoaderPosition
from zarrloader.order.steps import Steps

BATCH = 3


class CountingSource:
    spec = None

    def __init__(self, rows, position=None):
        self.rows = rows
        self.position = position or LoaderPosition()

    def steps(self, start):
        return Steps(self.rows, start, BATCH, rank=0, world_size=1, last="keep")

    def pass_length(self, start=0):
        return self.steps(start).count

    def checkpoint(self, consumed=None):
        return self.position.checkpoint(self.steps(self.position.origin.start), consumed)

    def iterate(self, spec=None):
        self.position.request_pass()
        return self._run_pass()

    def _run_pass(self):
        epoch, start = self.position.origin
        ticket = self.position.start_pass(self.pass_length(start))
        for handed, row in enumerate(range(start, self.rows, BATCH), 1):
            self.position.hand_over(ticket, handed)
            yield EpochPosition(epoch, row)
        self.position.end_pass(ticket)
