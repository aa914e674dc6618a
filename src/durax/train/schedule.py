"""Which phase, rate and rows each step of a run has. Arithmetic alone: it builds no model."""

import dataclasses
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from durax.config.phases import Phase
from durax.data.datasets import Dataset
from durax.data.order.timeline import Timeline
from durax.errors import ConfigError
from durax.train.learning_rate import Schedule
from durax.train.resume import COURSE_VERSION, Past

_UNLIMITED = sys.maxsize


@dataclasses.dataclass(frozen=True)
class Span:
    """A phase's steps: those after `start`, up to `end`."""

    phase: Phase
    data: Dataset
    rows_per_step: int
    start: int = 0
    end: int = 0
    asked_end: int = 0  # later than `end` if the data runs out first


@dataclasses.dataclass(frozen=True)
class RunSchedule:
    spans: Sequence[Span]
    schedules: Sequence[Schedule]  # for each span
    timeline: Timeline
    past: Past

    @classmethod
    def plan(cls, unplaced: Sequence[Span], past: Past, skips: Mapping[int, int]) -> "RunSchedule":
        """`skips` says how many batches to pass over before a step."""
        past.check_phases([span.phase for span in unplaced])
        spans, timeline = _place(unplaced, past, {})
        if skips:  # a skip may reach into later phases, whose steps are known only now
            spans, timeline = _place(spans, past, skips)
        if spans[0].phase.name and not past.phases and 0 < spans[-1].end <= past.step:
            raise spans[0].phase.config.error(
                f"this state is at step {past.step}, and `phases` ends at step {spans[-1].end}. "
                f"Steps count from 0, so begin with a phase of {past.step} steps",
                "load_full_state_path",
            )
        return cls(spans, _schedules(spans, past), timeline, past)

    @property
    def total_steps(self) -> int:
        return self.spans[-1].end

    def number_of(self, step: int) -> int:
        """Which span holds this step. Steps count from 1."""
        holders = (n for n, span in enumerate(self.spans) if span.end >= max(step, 1))
        return next(holders, len(self.spans) - 1)

    def rate(self, step: int) -> float:
        return self.schedules[self.number_of(step)].rate(step)

    def data_of(self, step: int) -> Dataset:
        """The dataset whose row numbers the step's segment of the timeline counts in."""
        segment = self.timeline.segment_of(step)
        return self.spans[self.number_of(step)].data.along(segment.mixture, segment.end)

    def data_metrics(self, step: int) -> dict[str, float]:
        """How much of each source the run has read once this step is done."""
        if not self.timeline.segments:
            return {}
        names = {source.name for span in self.spans for source in span.data.spec.sources}
        row = self.timeline.segment_of(step).row_after(step)
        return self.data_of(step).metrics(row, by_source=len(names) > 1)

    def ends_a_phase(self, step: int) -> bool:
        return any(span.phase.name and span.end == step for span in self.spans)

    def to_json(self, step: int) -> dict[str, Any]:
        """What a checkpoint of this step has to know."""
        pairs = list(zip(self.spans, self.schedules, strict=True))
        begun = pairs[: self.number_of(step) + 1] if self.spans[0].phase.name else pairs[-1:]
        phases = [
            {"name": span.phase.name, "settings": span.phase.settings, "end": span.end}
            | {"schedule": schedule.to_json()}
            for span, schedule in begun
        ]
        timeline = self.timeline.until(step).to_json()
        last_rate = self.past.last_rate if step == self.past.step else self.rate(step)
        return {
            "version": COURSE_VERSION,
            "timeline": timeline,
            "phases": phases if step else [],
            "last_rate": last_rate,
        }

    def notices(self) -> Iterator[str]:
        """What a user should know of the steps ahead."""
        past = self.past
        if past.step >= self.total_steps:
            return
        if (last := self.spans[-1]).end < last.asked_end < _UNLIMITED:
            yield (
                f"num_epoch ends the data at step {last.end} of {last.asked_end}. "
                "steps=-1 would fit the schedule to it."
            )
        optimizer = last.phase.config.optimizer
        if optimizer.enable_diloco and (unsynced := last.end % optimizer.diloco_sync_period):
            yield (
                f"the run's {last.end} steps are no multiple of diloco_sync_period, so evaluations "
                f"and exports will lack the last {unsynced} steps, which follow the last sync."
            )
        for span, schedule in zip(self.spans, self.schedules, strict=True):
            if max(schedule.end, past.step) < span.end:
                yield (
                    f"the schedule ends at step {schedule.end}, so the steps after it train at the "
                    f"rate {schedule.rate(span.end):g}. To train on, append a phase to `phases`."
                )
        before, now = past.last_rate, self.rate(past.step + 1)
        is_respanned = (
            past.phases and past.phases[-1]["schedule"]["steps"] != self.schedules[-1].steps
        )
        if is_respanned and not last.phase.name and before and not 0.8 < now / before < 1.25:
            yield (
                f"the schedule now spans {self.schedules[-1].steps} steps, so the rate jumps from "
                f"{before:g} to {now:g}. To extend a run from its last rate, use `phases`."
            )


def _place(
    unplaced: Sequence[Span], past: Past, skips: Mapping[int, int]
) -> tuple[list[Span], Timeline]:
    def begin(span: Span, step: int, timeline: Timeline) -> Timeline:
        return timeline.changed(step, span.rows_per_step, span.data.spec)

    def skip(number: int, after: int, batches: int, timeline: Timeline) -> Timeline:
        ahead = timeline
        for later in unplaced[number + 1 :]:
            if later.start < min(later.end, after + batches):
                ahead = begin(later, later.start, ahead)
        return begin(unplaced[number], after, timeline.skipping(after, batches, ahead))

    spans: list[Span] = []
    timeline = past.timeline
    for number, span in enumerate(unplaced):
        start = spans[-1].end if spans else 0
        now = max(start, past.step)
        if not span.phase.name:
            # The stages of a batch ramp share the length of the whole run.
            asked_end = min(
                _end(span, unplaced[-1].phase, 0, now, timeline), _ramp_end(span, start)
            )
        elif past.has_finished(number):
            asked_end = past.phases[number]["end"]
        else:
            asked_end = _end(span, span.phase, start, now, timeline)
        if span.phase.name and number == len(past.phases) - 1 and asked_end < past.step:
            raise ConfigError(
                f"phase `{span.phase.name}` has trained {past.step - start} steps already, so it "
                f"can't have steps={span.phase.steps}. To go back, use `durax rewind`."
            )
        end = asked_end
        if end > now:
            timeline = begin(span, now, timeline)
            for step in sorted(step for step in skips if now < step <= end):
                if step <= _last_step_of_data(timeline):
                    timeline = skip(number, step - 1, skips[step], timeline)
            end = min(end, _last_step_of_data(timeline))
        if end < asked_end and span.phase.name and not past.step:
            problem = f"the data ends at step {end}, in phase `{span.phase.name}`"
            raise span.phase.config.error(f"{problem}. Allow more epochs", "num_epoch")
        spans.append(dataclasses.replace(span, start=start, end=end, asked_end=asked_end))
    return spans, timeline


def _end(span: Span, length: Phase, start: int, now: int, timeline: Timeline) -> int:
    if length.tokens:
        left = max(0, length.tokens - timeline.tokens(start, now))
        return now - (-left // (span.rows_per_step * span.data.spec.length))
    return start + length.steps if length.steps else _UNLIMITED


def _ramp_end(span: Span, start: int) -> int:
    rows = span.phase.ramp_rows
    microbatch = span.rows_per_step / span.phase.config.gradient_accumulation_steps
    return _UNLIMITED if rows is None else start + math.ceil(rows / microbatch)


def _last_step_of_data(timeline: Timeline) -> int:
    last_step = timeline.segments[-1].last_step
    return _UNLIMITED if last_step is None else last_step


def _schedules(spans: Sequence[Span], past: Past) -> list[Schedule]:
    """The first spans the whole run. A phase's own lasts until the next phase that has one."""
    whole = spans[-1].end if spans[-1].asked_end == _UNLIMITED else spans[-1].asked_end
    schedules: list[Schedule] = []
    for number, span in enumerate(spans):
        phase = span.phase
        if schedules and not phase.has_own_schedule:
            if phase.name and span.start >= schedules[-1].start + schedules[-1].steps:
                raise ConfigError(
                    f"phase `{phase.name}` begins after the schedule's last step, so it has to set "
                    "its own. Give it a learning_rate, or a learning_rate_final_fraction."
                )
            schedules.append(schedules[-1])
            continue
        owners = (later.start for later in spans[number + 1 :] if later.phase.has_own_schedule)
        end = next(owners, whole) if phase.has_own_schedule else whole
        first_rate = schedules[-1].rate(span.start) if schedules else 0.0
        if schedules and span.start == past.step and past.last_rate is not None:
            first_rate = past.last_rate
        extent = {"start": span.start, "steps": max(1, end - span.start), "first_rate": first_rate}
        # A schedule that has begun stays as it is, whatever happens to the phases.
        if phase.name and number < len(past.phases):
            begun = past.phases[number]["schedule"]
            extent = begun if begun["start"] == span.start else extent
        own: dict[str, Any] = {"learning_rate_schedule_steps": -1} if schedules else {}
        if schedules and "learning_rate" not in phase.settings:
            own["learning_rate"] = extent["first_rate"]
        config = phase.config.optimizer.model_copy(update=own)
        schedules.append(
            Schedule(config, int(extent["start"]), int(extent["steps"]), extent["first_rate"])
        )
    return schedules
