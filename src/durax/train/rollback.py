"""What becomes of a run that has diverged: it goes back and skips some batches, or it ends."""

import logging

from durax.checkpoint.checkpointer import Checkpointer
from durax.errors import DuraxError
from durax.logging import EventLog
from durax.parallel import hosts
from durax.train.divergence import Diverged
from durax.train.state import RunState

logger = logging.getLogger(__name__)


def roll_back(
    diverged: Diverged, state: RunState, checkpointer: Checkpointer, events: EventLog
) -> None:
    """Restore a sound checkpoint, from which training will pass over the batches involved."""
    faults = state.config.faults
    if not faults.rollback_on_divergence:
        raise _final_error(diverged, state, "Lower learning_rate, or check the data.")
    earlier = [record for record in checkpointer.rewinds() if record["cause"] == "rollback"]
    if len(earlier) >= faults.max_rollbacks:
        advice = f"It has used its max_rollbacks={faults.max_rollbacks}. Lower learning_rate."
        raise _final_error(diverged, state, advice)
    sound = checkpointer.known_good(before=diverged.first_step)
    if not sound:
        raise _final_error(diverged, state, "No checkpoint from before that is known to be sound.")

    # The first bad loss may come from its own batch, or from the update before it.
    target, first = sound[-1], diverged.first_step - 1
    last_skip = earlier[-1]["skip"] if earlier and earlier[-1]["to"] == target else None
    if last_skip and diverged.first_step <= last_skip[1]:
        first = target + 1  # the trouble is back in the same place, so its cause lies earlier
    skip = [max(first, target + 1), diverged.step]
    checkpointer.rewind(target, skip, "rollback")
    state.restore()
    events.emit("rollback", state.step, from_step=diverged.step, skip=skip, cause=str(diverged))
    if hosts.index() == 0:
        message = "%s. Going back to step %d, without the batches of steps %d to %d."
        logger.warning(message, diverged, state.step, *skip)


def _final_error(diverged: Diverged, state: RunState, advice: str) -> DuraxError:
    message = f"the run has diverged: {diverged}. The checkpoints are as they were. {advice}"
    # A save can't know that its weights will fail on the next batch.
    if (saved := state.checkpoint) and saved.step >= diverged.first_step - 1:
        message += (
            f" If a restart fails at once, go back with `durax rewind`, or move {saved.path} away."
        )
    return DuraxError(message)
