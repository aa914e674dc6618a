"""A run's steps, tokens, rates, repeats, chip-hours and storage. It compiles nothing."""

import bisect
import dataclasses
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh

from durax.checkpoint.policy import AUTOSAVE_SECONDS, AUTOSAVES_TO_KEEP
from durax.config import Config
from durax.config.schema import MESH_AXES
from durax.data.sources import hub_dataset
from durax.data.workers import Limited, NotPreparedError
from durax.errors import DuraxError, InputError
from durax.parallel.accelerators import peak_tflops
from durax.plan.hardware import Chips
from durax.train.dry_run import planned_schedule
from durax.train.phase_setup import with_vocabulary
from durax.train.resolve import as_training_would_start
from durax.train.schedule import RunSchedule, Span
from durax.train.step import TrainStep

MOST_REPEATS = 4  # beyond about this many epochs, more of the same text teaches little
MOST_BYTES_TO_TOKENIZE = 32 * 2**20
_USUAL_CHIP = "NVIDIA H100"  # for chip-hours, where the chips have no published peak
_ORIGIN = "the plan"


@dataclasses.dataclass(frozen=True)
class PhasePlan:
    name: str
    first_step: int
    steps: int
    rows_per_step: int
    length: int
    tokens: int
    first_rate: float
    peak_rate: float
    last_rate: float
    chip_hours: float
    repeats: dict[str, float]  # how often each source has been read when the phase ends


@dataclasses.dataclass(frozen=True)
class CampaignPlan:
    """With no length to go by, it has no phases and its totals are None."""

    parameters: int
    chips: int
    peak_of: str  # the device whose peak rate the chip-hours assume
    peak_tflops: float
    mfu: float
    phases: list[PhasePlan]
    steps: int | None
    tokens: int | None
    chip_hours: float | None
    repeats: dict[str, float]
    checkpoint_bytes: int
    checkpoints_kept: int | None
    storage_bytes: int | None
    warnings: list[str]


def resolved(config: Config) -> Config:
    """With the architecture of its first weights, and the size of its vocabulary."""
    return with_vocabulary(as_training_would_start(config, None))


def plan_campaign(config: Config, chips: Chips, step: TrainStep | None = None) -> CampaignPlan:
    """`config` is resolved. `step` is the real one, where there is a mesh to build it on."""
    campaign, warnings = _forecast(config, chips.devices)
    step = step or _step_on_one_device(config)
    peak_of, peak = _peak(config, chips)
    flops_per_hour = 3600 * peak * 1e12 * config.launch.plan_mfu
    spans = [span for span in campaign.spans if span.end > span.start] if campaign else []
    phases = [_phase_plan(campaign, span, step, flops_per_hour) for span in spans if campaign]

    chip_hours = sum(phase.chip_hours for phase in phases)
    kept = _checkpoints_kept(config, phases, 3600 * chip_hours / chips.devices) if phases else None
    repeats = {name: count for phase in phases for name, count in phase.repeats.items()}
    state = jax.tree.leaves(step.state_template)
    checkpoint_bytes = sum(array.size * array.dtype.itemsize for array in state)
    return CampaignPlan(
        parameters=step.model.parameter_count,
        chips=chips.devices,
        peak_of=peak_of,
        peak_tflops=peak,
        mfu=config.launch.plan_mfu,
        phases=phases,
        steps=sum(phase.steps for phase in phases) or None,
        tokens=sum(phase.tokens for phase in phases) or None,
        chip_hours=chip_hours or None,
        repeats=repeats,
        checkpoint_bytes=checkpoint_bytes,
        checkpoints_kept=kept,
        storage_bytes=None if kept is None else kept * checkpoint_bytes,
        warnings=[*warnings, *_repeat_warnings(repeats)],
    )


def _peak(config: Config, chips: Chips) -> tuple[str, float]:
    if stated := config.run.peak_tflops_per_device:
        return "peak_tflops_per_device", stated
    dtype = jnp.dtype(config.execution.dtype.replace("auto", "bfloat16"))
    if peak := peak_tflops(chips, dtype):
        return chips.device_kind, peak
    return _peak(config, chips._replace(device_kind=_USUAL_CHIP))


def _forecast(config: Config, devices: int) -> tuple[RunSchedule | None, list[str]]:
    """The run from its first step. A plan leaves nothing behind, and waits for no large corpus."""
    with tempfile.TemporaryDirectory(prefix="durax-plan-") as scratch:
        elsewhere = {"base_output_directory": scratch, "data_cache_dir": config.token_cache_dir}
        config = config.updated(elsewhere, _ORIGIN)
        try:
            return _forecast_with_data(config, devices, scratch), []
        except DuraxError as error:
            problem = f"The sources' repeats are unknown: {str(error).rstrip('.')}."
            hint = " After `durax prepare`, a plan has them." * isinstance(error, NotPreparedError)
        if config.steps == -1 and not (config.total_tokens or config.phases):
            return None, [problem + hint]
        return planned_schedule(_on_synthetic_data(config), None, devices), [problem + hint]


def _forecast_with_data(config: Config, devices: int, scratch: str) -> RunSchedule:
    if config.plugins.data_factory or hub_dataset.is_named(config.data):
        raise InputError("a plan doesn't call data_factory or download hf_path")
    try:
        return planned_schedule(config, None, devices, Limited(most_bytes=0))
    except NotPreparedError:
        config = config.updated({"data_cache_dir": scratch}, _ORIGIN)
        return planned_schedule(config, None, devices, Limited(MOST_BYTES_TO_TOKENIZE))


def _on_synthetic_data(config: Config) -> Config:
    without_files = [
        {key: value for key, value in phase.items() if key != "train_files"}
        for phase in config.values()["phases"]
    ]
    settings: dict[str, Any] = {"dataset_type": "synthetic", "phases": without_files}
    settings |= dict.fromkeys(("train_files", "eval_files", "hf_path", "data_factory"), "")
    return config.updated(settings, _ORIGIN)


def _step_on_one_device(config: Config) -> TrainStep:
    """It has the run's model and state, whatever the run's mesh and kernels will be."""
    plain = {"global_batch_size": 1, "gradient_accumulation_steps": 1, "attention": "dot_product"}
    device = np.reshape(jax.devices("cpu")[:1], [1] * len(MESH_AXES))
    mesh = Mesh(device, MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES))
    return TrainStep(config.updated(plain | {"num_pipeline_microbatches": -1}, _ORIGIN), mesh)


def _phase_plan(
    campaign: RunSchedule, span: Span, step: TrainStep, flops_per_hour: float
) -> PhasePlan:
    length, tokens = (
        span.phase.config.max_target_length,
        campaign.timeline.tokens(span.start, span.end),
    )
    schedule = campaign.schedules[campaign.number_of(span.end)]
    return PhasePlan(
        name=span.phase.name,
        first_step=span.start + 1,
        steps=span.end - span.start,
        rows_per_step=span.rows_per_step,
        length=length,
        tokens=tokens,
        first_rate=schedule.rate(span.start + 1),
        peak_rate=_peak_rate(campaign, span),
        last_rate=schedule.rate(span.end),
        chip_hours=tokens * step.model.flops_per_token(length) / flops_per_hour,
        repeats=_repeats(campaign.data_metrics(span.end), span),
    )


def _peak_rate(campaign: RunSchedule, span: Span) -> float:
    """A schedule rises at most once, so this looks for the last step of the rise."""
    steps = range(span.start + 1, span.end)
    top = bisect.bisect_left(steps, True, key=lambda s: campaign.rate(s + 1) <= campaign.rate(s))
    return max(campaign.rate(steps.start + top), campaign.rate(span.end))


def _repeats(metrics: Mapping[str, float], span: Span) -> dict[str, float]:
    if "data/epochs" not in metrics:  # synthetic data
        return {}
    names = [source.name for source in span.data.spec.sources]
    return {name: metrics.get(f"data/{name}/epochs", metrics["data/epochs"]) for name in names}


def _repeat_warnings(repeats: Mapping[str, float]) -> Iterator[str]:
    for name, count in repeats.items():
        if count > MOST_REPEATS:
            yield (
                f"The source `{name}` repeats {count:,.1f} times. Past {MOST_REPEATS}, repeated "
                "text teaches little: lower its weight, or add data."
            )


def _checkpoints_kept(config: Config, phases: Sequence[PhasePlan], seconds: float) -> int:
    """At the run's end. A step that several rules keep may count twice, unless it is the last."""
    settings, steps = config.checkpoint, sum(phase.steps for phase in phases)
    if not settings.enable_checkpointing:
        return 0

    def before_the_end(length: float, period: float) -> int:
        return math.ceil(length / period) - 1 if period and length else 0

    periods = settings.checkpoint_period, settings.checkpoint_backup_period
    is_last_rolling = settings.save_checkpoint_on_completion or (
        periods[0] and steps % periods[0] == 0
    )
    is_last_permanent = phases[-1].name or (periods[1] and steps % periods[1] == 0)
    rolling = before_the_end(steps, periods[0])
    autosaves = 0
    if settings.checkpoint_period_seconds == "auto":
        autosaves = min(before_the_end(seconds, AUTOSAVE_SECONDS), AUTOSAVES_TO_KEEP)
    else:
        rolling += before_the_end(seconds, settings.checkpoint_period_seconds)
    if most := settings.max_num_checkpoints_to_keep:
        autosaves = min(autosaves, most)
        rolling = min(rolling, most - bool(is_last_rolling))
    permanent = before_the_end(steps, periods[1]) + sum(bool(each.name) for each in phases[:-1])
    permanent += before_the_end(seconds, settings.checkpoint_backup_period_seconds)
    last = bool(is_last_rolling or is_last_permanent)
    return min(steps, rolling + autosaves + permanent + settings.checkpoint_keep_best + last)
