"""Reads and writes the parts of a Lightning checkpoint that concern our loaders.

Those are the loaders' states, and Lightning's own counts of epochs and steps, which say where it will go on. Only this
module knows the layout of a checkpoint.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

#: A checkpoint's key for the training loaders' states.
_KEY = "zarrloader"

#: Who can resume a loader inside an epoch. If the user has wrapped it, Lightning's steps need not match its batches,
#: and then only the wrapper can, or nobody.
Resumer = Literal["callback", "wrapper", "nobody"]


class SavedLoader(NamedTuple):
    """One training loader's entry in a checkpoint."""

    state: dict[str, Any]
    resumer: Resumer = "callback"


class FitProgress(NamedTuple):
    """Where a fit begins, by Lightning's count."""

    epoch: int
    #: The steps that Lightning counts as done in that epoch.
    steps: int = 0
    #: Whether only the epoch's validation and hooks are left.
    has_only_hooks_left: bool = False
    #: Whether the saved states are from the epoch before `epoch`, so that the loaders must move on to the next.
    is_after_states: bool = False

    @property
    def is_inside_epoch(self) -> bool:
        return self.steps > 0 and not self.has_only_hooks_left


def progress_in(checkpoint: dict[str, Any], has_max_steps: bool) -> FitProgress:
    """Where Lightning will go on when it resumes from this checkpoint."""
    try:
        return _progress(checkpoint["loops"]["fit_loop"], has_max_steps)
    except KeyError:
        if _KEY in checkpoint:
            raise
        return FitProgress(checkpoint.get("epoch", 0))  # a run without our loaders must not fail here


def _progress(fit_loop: dict[str, Any], has_max_steps: bool) -> FitProgress:
    """Interpret Lightning's counters. It counts each epoch and step as ready, then processed, and last completed."""
    epochs, batch_progress = fit_loop["epoch_progress"]["current"], fit_loop["epoch_loop.batch_progress"]
    steps = batch_progress["current"]
    is_finished = batch_progress["is_last_batch"] and steps["ready"] == steps["processed"]
    # With max_steps Lightning goes on counting an epoch's steps, even after the hooks at that epoch's end.
    if epochs["ready"] == epochs["processed"] and not has_max_steps:
        has_ended = is_finished or epochs["completed"] < epochs["processed"]
        return FitProgress(epochs["processed"], is_after_states=has_ended and steps["processed"] > 0)
    epoch = epochs["ready"] - 1 if steps["processed"] else epochs["processed"]
    if is_finished and steps["completed"] < steps["processed"]:  # saved in the hook after the last step
        return FitProgress(epoch + 1, is_after_states=True)
    return FitProgress(epoch, steps["processed"], is_finished)


def steps_done(checkpoint: dict[str, Any]) -> int:
    """The steps of the current epoch that have been trained. A step that failed is not among them."""
    return checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]["processed"]


def count_as_started(checkpoint: dict[str, Any], epoch: int) -> None:
    """Correct the checkpoint's count of started epochs, so that it includes ``epoch``.

    After a resume from an epoch's last step, Lightning trains the next epoch without counting its start. It would then
    mistake a checkpoint from inside an epoch for one from between two, and the other way round.
    """
    epochs = checkpoint["loops"]["fit_loop"]["epoch_progress"]
    missed = max(0, epoch + 1 - epochs["current"]["started"])
    for counts in (epochs["current"], epochs["total"]):
        counts["ready"] += missed
        counts["started"] += missed


def reopen_epoch(checkpoint: dict[str, Any], max_epochs: int) -> None:
    """Mark the last epoch as not ended, if Lightning is going to enter it again.

    It does that when ``max_steps`` is set, and would then count the epoch twice against ``max_epochs``.
    """
    fit_loop = checkpoint["loops"]["fit_loop"]
    epochs, steps = fit_loop["epoch_progress"], fit_loop["epoch_loop.batch_progress"]
    ended = epochs["current"]["processed"]
    is_run_over = ended >= max_epochs and steps["is_last_batch"]
    if steps["current"]["processed"] and ended == epochs["current"]["ready"] and not is_run_over:
        for counts in (epochs["current"], epochs["total"]):
            counts["processed"] = counts["completed"] = counts["ready"] - 1


def lightnings_states(checkpoint: dict[str, Any]) -> list[Any]:
    """The states that Lightning itself took, one from each training loader that has ``state_dict``."""
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader", [])


def put_saved(checkpoint: dict[str, Any], saved: list[SavedLoader]) -> None:
    checkpoint[_KEY] = [each._asdict() for each in saved]


def take_saved(checkpoint: dict[str, Any]) -> list[SavedLoader]:
    """Return the loaders' states, and remove them from where Lightning would load them a second time."""
    states = lightnings_states(checkpoint)
    if _KEY in checkpoint:
        saved = [SavedLoader(**each) for each in checkpoint[_KEY]]
    else:  # it was written without the callback
        saved = [SavedLoader(state) for state in states if is_loader_state(state)]
        states[:] = [{} if is_loader_state(state) else state for state in states]
    if saved and not any(states):
        states.clear()  # Lightning wants none, or one for each loader with state_dict, which a DataLoader lacks
    return saved


def is_loader_state(state: Any) -> bool:
    if not isinstance(state, dict) or not state.keys() >= {"format", "epoch", "position"}:
        return False
    return "mix" in state or "manifest" in state
