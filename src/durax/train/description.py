"""What a run says of itself: in its folder, and to the user as it starts."""

import json
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from durax import storage
from durax.checkpoint.files import files_at, retrying
from durax.config import Config
from durax.config.config import absolute
from durax.convert import keep_tokenizer
from durax.parallel import hosts
from durax.train.config_diff import describe
from durax.train.phase_setup import PhaseSetup

if TYPE_CHECKING:
    from durax.train.state import RunState

logger = logging.getLogger(__name__)

_KERNELS_FILE, _KERNELS_VERSION = "kernels.json", 1


def keep_settings(config: Config, recipes: Sequence[PhaseSetup]) -> None:
    """Write config.yml, the tokenizer's copy and the choice of kernels. Every process calls it."""
    chosen = {recipe.phase.name: recipe.train_step.model.execution.record() for recipe in recipes}
    kernels = json.dumps({"format_version": _KERNELS_VERSION, "phases": chosen})

    def write() -> None:
        storage.write_atomically(f"{config.run_dir}/config.yml", config.to_yaml().encode())
        storage.write_atomically(f"{config.run_dir}/{_KERNELS_FILE}", kernels.encode())
        keep_tokenizer(config)

    hosts.on_leader("config.yml", write)


def earlier_kernels(run_dir: str) -> dict[str, Any]:
    """What each phase ran on when the run last saved. A run can do without this."""
    location = f"{run_dir}/{_KERNELS_FILE}"

    def read() -> dict[str, Any]:
        content = retrying(f"read {location}", lambda: files_at(location).read(location))
        try:
            record = json.loads(content or "")
            return dict(record["phases"]) if record["format_version"] == _KERNELS_VERSION else {}
        except (ValueError, KeyError, TypeError):
            return {}

    return hosts.on_leader(_KERNELS_FILE, read)


def introduce(state: "RunState") -> None:
    step = state.next_recipe.train_step
    logger.info(
        "%s parameters in %s on %d %s device(s); %d rows of %d tokens a step",
        f"{step.model.parameter_count:,}",
        step.model.execution.dtype,
        step.mesh.size,
        step.model.execution.platform,
        state.next_recipe.span.rows_per_step,
        step.shape.length,
    )
    if state.checkpoint:
        logger.info("resuming at step %d from %s", state.step, state.checkpoint.path)
        _warn_of_own_checkpoint(state.config, state.checkpoint.path)
    if state.changes and state.step >= state.campaign.total_steps:
        message = "no step is left to train, so the run stays as it was. Not applied: %s"
        logger.warning(message, describe(state.changes))
    elif state.changes:
        logger.warning("changed since the checkpoint: %s", describe(state.changes))
    for notice in state.campaign.notices():
        logger.warning("%s", notice)


def _warn_of_own_checkpoint(config: Config, resumed: str) -> None:
    folder = f"{config.run_dir}/checkpoints/"
    for key in ("load_full_state_path", "load_parameters_path"):
        named = absolute(getattr(config, key)) if getattr(config, key) else ""
        if named.startswith(folder) and named != resumed:
            logger.warning(
                "%s is ignored: a run resumes from its own newest checkpoint, and retention may "
                "delete the one named. To go back to it, run `durax rewind %s --to %s`.",
                key,
                config.run_dir,
                named.removeprefix(folder).partition("/")[0],
            )
