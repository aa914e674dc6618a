"""One fit. It owns the order: update, evaluate, decide whether to stop, save.

The devices work on one step while the host reads the step before, so neither waits for the other.
"""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from durax.errors import DuraxError
from durax.parallel import hosts, signals
from durax.parallel.watchdog import Watchdog
from durax.train import emergency_save
from durax.train.divergence import Diverged
from durax.train.examiner import Examiner
from durax.train.hooks import Hooks
from durax.train.prefetch import Feed
from durax.train.recorder import Dispatched
from durax.train.results import Results
from durax.train.rollback import roll_back
from durax.train.saver import Saver
from durax.train.startup import OpenRun
from durax.train.stop_flags import Agreement, Votes

logger = logging.getLogger(__name__)


class Loop:
    def __init__(self, run: OpenRun, hooks: Hooks, is_stop_requested: Callable[[], bool]) -> None:
        self._run, self._state, self._hooks = run, run.state, hooks
        self._is_stop_requested = is_stop_requested
        self._agreement = Agreement(run.state.recipe.mesh, self._own_votes)
        self._saver = Saver(run.state, run.checkpointer, run.recorder, hooks.state_dict)
        self.watchdog = Watchdog(run.state.config, self.record_stall, self._save_before_exit)
        self._examiner = Examiner(run.state, hooks, self._agreement, self.watchdog)
        self.results = Results(
            run.state, run.recorder, hooks, self._examiner, self._saver, self.watchdog
        )

    def fit(self, steps: int | None) -> str:
        """Train so many steps, or to the run's end; save; and say why the fit ended."""
        state = self._state
        self._until = math.inf if steps is None else state.step + steps
        self._agreement.start_afresh()
        self._aim()
        self.results.make_up_for_evaluation()
        while not self._reason_to_end():
            try:
                self._train_phase()
            except Diverged as diverged:
                self._roll_back(diverged)
        # The save may be most of a short round, so a signal or a request during it counts too.
        saved_for, reason = None, self._agree_on_ending()
        while reason != saved_for:
            self._save_if_due(ending=reason)
            self._announce_checkpoints(wait=True)
            saved_for, reason = reason, self._agree_on_ending()
        if state.step == self._last_step:
            self._saver.note_completion(self.results.measured)
        return reason

    def _aim(self) -> None:
        """Again after a rollback, whose skipped batches may end the data sooner."""
        self._last_step = int(min(self._until, self._state.campaign.total_steps))
        self._examiner.end_of_fit = self._last_step

    def _train_phase(self) -> None:
        """Train to the end of the next step's phase, unless the fit ends first."""
        state, campaign = self._state, self._state.campaign
        number = campaign.number_of(state.step + 1)
        last_step = min(campaign.spans[number].end, self._last_step)
        self._save_if_due()
        with contextlib.closing(Feed(state.next_recipe, campaign, state.step, last_step)) as feed:
            self._get_ready(number)
            self._look_ahead(feed)
            self._agreement.exchange_now()
            while state.step < last_step and not self._reason_to_end():
                self._dispatch(feed.take())
                # An evaluation needs this step's weights, before the next step takes them.
                self.results.read(leave=0 if self._examiner.is_due(state.step) else 1)
                self._look_ahead(feed)
                self._announce_checkpoints(wait=False)
                self._agreement.exchange()
                if state.step < last_step and not self._reason_to_end():
                    self._save_if_due()
        self.results.read(leave=0)

    @property
    def votes(self) -> Votes:
        return self._agreement.votes

    def _own_votes(self) -> Votes:
        failure = self._hooks.failure
        exit_code = getattr(failure, "exit_code", DuraxError.exit_code) if failure else 0
        timers = self._run.checkpointer.timers()
        return Votes(signals.received(), self._is_stop_requested(), exit_code, *timers)

    def _reason_to_end(self) -> str | None:
        state, votes = self._state, self._agreement.votes
        if votes.failed:
            return "error"
        if votes.signal:
            return "preempted"
        if rule := state.scores.reason_to_stop(state.config.evaluation):
            return rule
        if state.step >= state.campaign.total_steps:
            return "completed"
        if votes.stop_requested:
            return "stop_requested"
        return "steps" if state.step >= self._last_step else None

    def _agree_on_ending(self) -> str:
        self._agreement.exchange_now()
        return self._reason_to_end() or "steps"

    def _get_ready(self, number: int) -> None:
        """Wait for this phase's programs, and have the next phase's compiled meanwhile."""
        state, events = self._state, self._run.events
        programs, span = state.recipes[number].programs, state.campaign.spans[number]
        self.watchdog.note("compiling", "the compiler")
        for compilation in programs.needed():
            if not self._agreement.wait_for(compilation):
                return  # a signal came first
            compilation.result()
        if programs.started and not self._run.recorder.seconds_per_step:
            events.emit("compile", state.step, seconds=time.time() - programs.started)
        if number + 1 < len(state.recipes):  # the boundary needs this phase's evaluation too
            state.recipes[number].start_compiling()
            state.recipes[number + 1].start_compiling()
        if changes := state.take_changes():
            events.emit("config_change", state.step, changes=changes)
        if span.phase.name and state.step == span.start:
            events.emit("phase", state.step, name=span.phase.name, index=number)
            if hosts.index() == 0:
                logger.info("phase %s: steps %d to %d", span.phase.name, span.start + 1, span.end)
        self.results.show(state="training")

    def _look_ahead(self, feed: Feed) -> None:
        self.watchdog.note("training", f"the data of the steps after {self._state.step}")
        if not self._hooks.failure:
            with self._hooks.failing_after_a_save():
                feed.look_ahead(give_up=lambda: signals.received() > 0)

    def _dispatch(self, batch: Any) -> None:
        state, step, started = self._state, self._state.step + 1, time.perf_counter()
        self.watchdog.note("training", f"step {step}")
        self._run.lock.check()
        train_step, rate = state.next_recipe.train_step, state.campaign.rate(step)
        self.results.expect(Dispatched(step, train_step, rate, started, state.advance(batch)))

    def _save_if_due(self, ending: str | None = None) -> None:
        if due := self._saver.due(self._agreement.take_timers, self.results.measured, ending):
            self.results.read(leave=0)
            self.watchdog.note("saving", f"the save of step {self._state.step}")
            self._saver.save(due, self.results.measured, is_last=ending is not None)

    def _announce_checkpoints(self, wait: bool) -> None:
        self.watchdog.note("saving" if wait else "training", "a checkpoint and its callbacks")
        for info in self._saver.committed(wait):
            self._hooks.call("on_checkpoint", self.results.show(checkpoint=info))

    def _roll_back(self, diverged: Diverged) -> None:
        self._announce_checkpoints(wait=True)
        roll_back(diverged, self._state, self._run.checkpointer, self._run.events)
        self._saver.note_rollback()
        self._hooks.load_state_dict(self._state.callback_states)
        self.results.start_afresh()
        self._aim()

    def record_stall(self, seconds: float, awaited: str) -> None:
        self._run.events.emit(
            "stall", self.results.status.step, seconds=seconds, waiting_for=awaited
        )

    def _save_before_exit(self, error: DuraxError) -> None:
        emergency_save.save_if_possible(self.results)
        self._run.events.emit("run_end", self._state.step, reason="error", error=str(error))
        self._run.events.flush()
