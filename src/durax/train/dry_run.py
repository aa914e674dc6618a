"""A run's campaign as the next start would see it. This takes no lock and builds no model."""

from durax.checkpoint.manifest import Manifest
from durax.checkpoint.rewinds import read_rewinds
from durax.config import Config
from durax.config.division import rows_per_step
from durax.config.phases import read_phases
from durax.data.datasets import load_data_of_phases
from durax.data.order.timeline import skips_of
from durax.data.workers import Engine, run_locally
from durax.train.schedule import RunSchedule, Span


def planned_schedule(
    config: Config,
    manifest: Manifest | None,
    devices: int,
    engine: Engine = run_locally,
    is_branch: bool = False,
) -> RunSchedule:
    """The steps on so many devices: those up to `manifest`, if there is one, as they were.

    A branch has no checkpoint yet, and `manifest` is that of its load_full_state_path.
    """
    phases = read_phases(config)
    datasets = load_data_of_phases(phases, engine=engine)
    spans = [
        Span(phase, data, rows_per_step(phase.config, devices))
        for phase, data in zip(phases, datasets, strict=True)
    ]
    skips = skips_of(read_rewinds(config.run_dir))
    if not manifest:
        return RunSchedule.plan(spans, skips)
    own_config = None if is_branch else manifest.config
    return RunSchedule.plan(spans, skips, manifest.step, manifest.progress, own_config)
