"""Finds the mesh, microbatch and remat policy that fit with the least estimated time."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from durax.config import Config
from durax.config.phases import read_phases
from durax.errors import InputError
from durax.plan.campaign import resolved
from durax.plan.candidates import (
    Candidate,
    Layout,
    Workload,
    batch_settings,
    candidates,
    divides,
    layouts,
    recomputation,
)
from durax.plan.hardware import Hardware
from durax.plan.plan import Plan, plan_of_step, planned_step, seconds_of_products
from durax.plan.traffic import step_seconds
from durax.train.step import TrainStep

logger = logging.getLogger(__name__)

MOST_COMPILATIONS = 6
_ORIGIN = "the search"
# Guesses are rough, so one time beats another only if it is below this share of it.
_WORTHWHILE = 0.97


@dataclasses.dataclass(frozen=True)
class Trial:
    settings: dict[str, Any]  # those that differ from the user's
    estimated_seconds: float  # the plan's step time, plus what remat computes again
    plan: Plan

    def describe(self) -> str:
        return _as_arguments(self.settings) or "the config as it is"


def search(config: Config, hardware: Hardware) -> list[Trial]:
    """The steps that were compiled, the best first. Each has the config's tokens a step.

    Of several phases it takes the one with the longest rows, and only meshes that suit all.
    """
    phases = read_phases(resolved(config))
    batches = [(each.config, _rows_per_step(each.config, hardware)) for each in phases]
    sizes = [(config.max_target_length, rows) for config, rows in batches]
    hardest = sizes.index(max(sizes))
    choices = [
        layout
        for layout in layouts(*batches[hardest], hardware)
        if all(divides(layout.shape, *batch) for batch in batches)
    ]
    return [
        dataclasses.replace(trial, plan=dataclasses.replace(trial.plan, phase=phases[hardest].name))
        for trial in sorted(_compile_the_best(phases[hardest].config, hardware, choices), key=_rank)
    ]


def _compile_the_best(config: Config, hardware: Hardware, choices: Sequence[Layout]) -> list[Trial]:
    waiting = list(candidates(config, hardware, _workload(config, hardware, choices), choices))
    trials: list[Trial] = []
    with contextlib.suppress(InputError):  # the user's own mesh may be what needs replacing
        trials.append(_trial({}, planned_step(config, hardware), hardware))

    room = float(hardware.capacity_bytes)  # for a guess, going by the last that was compiled
    while len(trials) < MOST_COMPILATIONS and (candidate := _next(waiting, room, trials)):
        waiting.remove(candidate)
        settings = _settings(config, hardware, candidate.layout, candidate.remat_policy)
        try:
            step = planned_step(config.updated(settings, _ORIGIN), hardware)
        except InputError:  # a feature that can't use one of its axes
            waiting = [each for each in waiting if each.layout.shape != candidate.layout.shape]
            continue
        logger.info("Trying %s", _as_arguments(settings))
        trials.append(trial := _trial(settings, step, hardware))
        needed = trial.plan.total_bytes or 1.25 * hardware.capacity_bytes
        room = candidate.bytes * hardware.capacity_bytes / needed
    return trials


def _as_arguments(settings: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def _rows_per_step(config: Config, hardware: Hardware) -> int:
    asked = config.execution
    rows = round(asked.per_device_batch_size * len(hardware.devices))
    return asked.global_batch_size or max(1, rows) * asked.gradient_accumulation_steps


def _workload(config: Config, hardware: Hardware, choices: Sequence[Layout]) -> Workload:
    if not choices:
        key = "global_batch_size" if config.global_batch_size else "per_device_batch_size"
        problem = "no mesh of these chips divides both this batch and the model. Use more rows"
        raise config.error(problem, key, "compile_topology")
    # Every model can split its rows, so this layout has the best chance.
    plainest = min(choices, key=_complexity)
    settings = _settings(config, hardware, plainest, "full")
    step = planned_step(config.updated(settings, _ORIGIN), hardware)
    if not (seconds := seconds_of_products(step)):
        raise config.error("a search needs the chips' peak rate", "peak_tflops_per_device")
    return Workload(step.model.parameter_count, step.model.execution.dtype, seconds)


def _complexity(layout: Layout) -> int:
    return sum(layout.shape[axis] > 1 for axis in ("pipeline", "context", "expert", "tensor"))


def _next(waiting: Sequence[Candidate], room: float, trials: Sequence[Trial]) -> Candidate | None:
    fitting = [each for each in waiting if each.bytes <= room]
    least = min((each.seconds for each in fitting), default=0)
    # Among about equal guesses, a plain mesh with little traffic holds the fewest surprises.
    fastest = min(
        (each for each in fitting if _WORTHWHILE * each.seconds <= least),
        key=lambda each: (_complexity(each.layout), each.seconds + each.link_seconds),
        default=None,
    )
    if times := [trial.estimated_seconds for trial in trials if trial.plan.fits]:
        return fastest if fastest and fastest.seconds < _WORTHWHILE * min(times) else None
    if fastest or any(trial.settings for trial in trials):
        return fastest
    # Nothing is expected to fit, but only the compiler knows.
    return min(waiting, key=lambda each: each.bytes, default=None)


def _settings(config: Config, hardware: Hardware, layout: Layout, policy: str) -> dict[str, Any]:
    settings: dict[str, Any] = {
        f"{network}_{axis}_parallelism": size
        for network, sizes in (("dcn", layout.dcn), ("ici", layout.ici))
        for axis, size in sizes.items()
    }
    if layout.shape["pipeline"] > 1:
        settings["num_pipeline_microbatches"] = layout.pipeline_microbatches
    settings |= batch_settings(layout.accumulation, layout.rows) | {"remat_policy": policy}
    if not config.execution.global_batch_size:  # in the user's own terms
        del settings["global_batch_size"]
        settings["per_device_batch_size"] = layout.rows / len(hardware.devices)
    return {key: value for key, value in settings.items() if value != getattr(config, key)}


def _trial(settings: dict[str, Any], step: TrainStep, hardware: Hardware) -> Trial:
    plan, execution = plan_of_step(step, hardware), step.model.execution
    compute = (plan.compute_seconds or 0) * recomputation(execution.remat_policy, execution.kept)
    return Trial(settings, step_seconds(compute, plan.traffic), plan)


def _rank(trial: Trial) -> tuple[bool, float]:
    """Those that fit by their time, and then the others by their size."""
    if trial.plan.fits:
        return False, trial.estimated_seconds
    return True, trial.plan.total_bytes or float("inf")
