"""The rows of every step of a run, as a short list of segments. Checkpoints keep the past ones."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from durax.data.order.blend import MixtureSpec, MixtureState


@dataclasses.dataclass(frozen=True)
class Segment:
    """After `step` steps, each step takes the blend's next `rows_per_step` rows, from `row` on."""

    step: int
    rows_per_step: int
    row: int
    end: int | None  # rows from this one on are padding
    blend: MixtureState

    def row_after(self, step: int) -> int:
        row = self.row + (step - self.step) * self.rows_per_step
        # The last batch's padding is no data: a resume with more epochs goes on from the real end.
        return row if self.end is None else min(row, max(self.end, self.row))

    @property
    def last_step(self) -> int | None:
        """The step that exhausts the data, if any does."""
        if self.end is None:
            return None
        return self.step - (self.row - max(self.end, self.row)) // self.rows_per_step


@dataclasses.dataclass(frozen=True)
class Timeline:
    segments: tuple[Segment, ...] = ()

    def segment_of(self, step: int) -> Segment:
        """The segment that gives this step its rows. Steps count from 1."""
        return next((s for s in reversed(self.segments) if s.step < step), self.segments[0])

    def stretches(self, after: int, until: int) -> list[tuple[Segment, int, int]]:
        """The segments of these steps, each with the step that it starts after and its last."""
        ends = [*(segment.step for segment in self.segments[1:]), until]
        found = zip(self.segments, ends, strict=False)
        spans = ((segment, max(segment.step, after), min(end, until)) for segment, end in found)
        return [(segment, first, last) for segment, first, last in spans if first < last]

    def tokens(self, after: int, until: int) -> int:
        """The room in these steps' batches, padding included."""
        return sum(
            (last - first) * segment.rows_per_step * segment.blend.length
            for segment, first, last in self.stretches(after, until)
        )

    def until(self, step: int) -> "Timeline":
        return Timeline(tuple(segment for segment in self.segments if segment.step < step))

    def changed(
        self,
        step: int,
        rows_per_step: int,
        spec: MixtureSpec,
        longest: int,
        in_use: Collection[str],
    ) -> "Timeline":
        """With these rows after `step`. Asking for what is there already changes nothing."""
        last = self.segments[-1] if self.segments else None
        row = last.row_after(step) if last else 0
        if last and last.blend.grants(spec):
            # The same cursors, under the names that their sources have now.
            blend = MixtureState.start(spec, last.blend.cursors)
        else:
            cursors = last.blend.cursors_at(row) if last else ()
            blend, row = MixtureState.start(spec, cursors, longest, in_use), 0
        segment = Segment(step, rows_per_step, row, blend.end(spec.epochs), blend)
        if last and segment == dataclasses.replace(last, step=step, row=last.row_after(step)):
            return self
        return self._then(segment)

    def skipping(self, step: int, batches: int, ahead: "Timeline") -> "Timeline":
        """After `step`, every source stands where `ahead` has it that many batches later."""
        landing = ahead.segment_of(step + batches)
        row = landing.row_after(step + batches)
        return self._then(dataclasses.replace(landing, step=step, row=row))

    def _then(self, segment: Segment) -> "Timeline":
        return Timeline((*self.until(segment.step).segments, segment))

    def to_json(self) -> list[dict[str, Any]]:
        return [vars(segment) | {"blend": segment.blend.to_json()} for segment in self.segments]

    @classmethod
    def from_json(cls, stored: list[dict[str, Any]]) -> "Timeline":
        fields: list[Any] = [
            each | {"blend": MixtureState.from_json(each["blend"])} for each in stored
        ]
        return cls(tuple(Segment(**each) for each in fields))


def skips_of(rewinds: Iterable[Mapping[str, Any]]) -> dict[int, int]:
    """How many batches to pass over before each step, after all these rewinds.

    A rewind names steps as they were numbered then, so it moves the later skips forward.
    """
    skips: dict[int, int] = {}
    for first, last in (rewind["skip"] for rewind in rewinds if rewind["skip"]):
        count = last - first + 1
        merged = sum(batches for step, batches in skips.items() if first <= step <= last + 1)
        earlier = {step: batches for step, batches in skips.items() if step < first}
        later = {step - count: batches for step, batches in skips.items() if step > last + 1}
        skips = earlier | {first: count + merged} | later
    return skips
