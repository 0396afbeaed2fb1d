"""Keeps ``TorchDataset`` correct inside a ``DataLoader`` that has gone through ``accelerator.prepare``.

Such a ``DataLoader`` shards its batches again, counts epochs from 0, and fetches one batch ahead. Each of those could
lose rows or undo a loaded state. This module does not import Accelerate.
"""

from __future__ import annotations

from typing import Any

from zarrloader.adapters.protocol import BatchSource
from zarrloader.adapters.wrappers import sources_in, stacks_batches
from zarrloader.errors import UsageError
from zarrloader.loader.ranks import double_sharding_error, is_sharded_by_accelerate, prepared_data_loader


class AccelerateGuard:
    """Checks and corrects what Accelerate does to a loader.

    It does nothing unless Accelerate is iterating that loader.
    """

    def __init__(self, source: BatchSource) -> None:
        self._source = source
        self._last_count = 0

    def _prepared(self) -> Any:
        prepared = prepared_data_loader()
        return prepared if prepared is not None and self._source in sources_in(prepared.dataset) else None

    def begin_pass(self) -> None:
        if (prepared := self._prepared()) is None:
            return
        if stacks_batches(prepared):
            raise UsageError(
                "The dataset yields whole batches, and this DataLoader would batch them again. Give it "
                "batch_size=None. For Hugging Face's Trainer, use: from zarrloader.adapters.transformers import Trainer"
            )
        if is_sharded_by_accelerate() and self._source.rank_choice.resolve().world_size > 1:
            raise double_sharding_error()
        self.takes_epoch(prepared.iteration)  # a wrapper may not have passed set_epoch on

    def takes_epoch(self, epoch: int) -> bool:
        """Handle a ``set_epoch`` that comes from Accelerate, and return whether this one did.

        Accelerate counts from 0 even after a resume. Its count must not undo a loaded state, so it is followed only
        when it changes.
        """
        prepared = self._prepared()
        if prepared is None or epoch != prepared.iteration:
            return False
        if epoch != self._last_count and not self._source.position.handed_all:
            self._source.set_epoch(epoch)
        self._last_count = epoch
        return True

    def require_no_batch_ahead(self) -> None:
        prepared = self._prepared()
        # A stateful DataLoader takes the state before it fetches ahead.
        if prepared is not None and not (prepared.end_of_dataloader or prepared.use_stateful_dataloader):
            raise UsageError(
                "Accelerate has fetched ahead, so the state would skip a batch that was not trained on. Call "
                "state_dict(consumed=n) with this pass's steps so far, or iterate loader.to_torch(accelerator.device) "
                "without accelerator.prepare."
            )
