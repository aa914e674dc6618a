"""What a checkpoint says of the steps behind it. The steps ahead are planned from there."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from durax.config.phases import Phase
from durax.data.datasets import Dataset
from durax.data.fingerprint import identities
from durax.data.order.mixture import MixtureSpec, MixtureState
from durax.data.order.timeline import Segment, Timeline
from durax.errors import ConfigError, InputError

if TYPE_CHECKING:
    from durax.train.schedule import Span

COURSE_VERSION = 2


@dataclasses.dataclass(frozen=True)
class Past:
    step: int = 0
    timeline: Timeline = dataclasses.field(default_factory=Timeline)
    # Of each phase that has begun: its name, settings, last step and schedule.
    phases: Sequence[Mapping[str, Any]] = ()
    last_rate: float | None = None

    @classmethod
    def read(
        cls,
        step: int,
        progress: Mapping[str, Any],
        saved_config: Mapping[str, Any] | None,
        spans: Sequence["Span"],
    ) -> "Past":
        """`spans` are the run's today. A state from another run comes without `saved_config`."""
        if not step:
            return cls()
        saved, today = saved_config or {}, spans[0]
        if course := progress.get("course"):
            if course["version"] > COURSE_VERSION:
                raise InputError(
                    f"the checkpoint describes its course in version {course['version']}, and "
                    f"this Durax reads version {COURSE_VERSION}. Upgrade Durax."
                )
            timeline, phases = Timeline.from_json(course["timeline"]), course["phases"]
            last_rate = course["last_rate"]
        else:
            # The first format had one number for the data. Another program's state has none.
            batch = saved.get("global_batch_size") or today.rows_per_step
            segments = [_only_segment(step, progress, today.data, batch)] if progress else []
            timeline, end = Timeline(tuple(segments)), max(saved.get("steps", step), step)
            schedule = {"start": 0, "steps": end, "first_rate": 0.0}
            phases = [{"name": "", "settings": {}, "end": end, "schedule": schedule}]
            last_rate = progress.get("metrics", {}).get("learning/current_learning_rate")
        # A branch is bound by the other run's phases only if it goes on with that campaign.
        if not (saved_config or (today.phase.name and today.phase.name == phases[0]["name"])):
            phases = []
        return cls(step, timeline, phases, last_rate)

    def has_finished(self, number: int) -> bool:
        return number < len(self.phases) and self.phases[number]["end"] <= self.step

    def check_phases(self, phases: Sequence[Phase]) -> None:
        """Refuse a change to a phase that is over."""
        for number, before in enumerate(self.phases):
            now = phases[number] if number < len(phases) else None
            is_gone = now and now.name and before["name"] not in ("", now.name)
            if is_gone and not self.has_finished(number):
                trained = self.step - (self.phases[number - 1]["end"] if number else 0)
                raise ConfigError(
                    f"phase `{before['name']}` is under way, so it has to stay phase {number + 1} "
                    f"in `phases`. To end it now, give it `steps: {trained}`."
                )
            if not self.has_finished(number) or not (before["name"] or (now and now.name)):
                continue
            if not before["name"]:
                if now and now.steps != before["end"] and not now.tokens:
                    raise ConfigError(
                        f"the run has trained {before['end']} steps, so its first phase has to be "
                        f"{{name: {now.name}, steps: {before['end']}}}. Append the others."
                    )
            elif not now or now.name != before["name"]:
                raise ConfigError(
                    f"phase `{before['name']}` has finished, so it has to stay phase {number + 1} "
                    "in `phases`. Only phases that haven't ended can change."
                )
            else:
                _check_settings(before["settings"], now)


def _check_settings(before: Mapping[str, Any], phase: Phase) -> None:
    for key in {*before, *phase.settings}:
        if (old := before.get(key, "unset")) != (new := phase.settings.get(key, "unset")):
            raise ConfigError(
                f"phase `{phase.name}` has finished with {key}={old}, so it can't have "
                f"{key}={new}. Undo that and append a phase, or go back with `durax rewind`."
            )


def _only_segment(step: int, progress: Mapping[str, Any], data: Dataset, batch: int) -> Segment:
    saved, rows, sources = progress["data"], progress["rows"], list(data.spec.sources)
    if "sources" in saved:
        # Of a source whose files have changed since, the size can only be guessed.
        unchanged = {source.identity: source for source in sources}
        then = zip(saved["sources"], identities(saved), saved["shares"], strict=True)
        sources = [
            unchanged.get(identity, sources[min(number, len(sources) - 1)])._replace(
                name=source["name"], identity=identity, share=share
            )
            for number, (source, identity, share) in enumerate(then)
        ]
    mixture = MixtureState.start(MixtureSpec(sources, saved["settings"]["max_target_length"]))
    if -(-rows // batch) == step:
        return Segment(0, batch, 0, None if rows == step * batch else rows, mixture)
    if rows % step == 0:
        return Segment(0, rows // step, 0, None, mixture)
    # The batch changed on the way, so only the last step's place is known.
    batch = min(batch, rows)
    return Segment(step - 1, batch, rows - batch, None, mixture)
