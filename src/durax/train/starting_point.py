"""What a run starts from: its own checkpoint, earlier weights, another run's state, or nothing."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from durax.checkpoint.architecture import check_architecture, check_arrays_fit
from durax.checkpoint.reading import SavedCheckpoint, open_checkpoint
from durax.config import Config, stored
from durax.config.config import absolute
from durax.config.origins import DEFAULT
from durax.config.schema import TOKENIZER_KEYS
from durax.convert.adoption import adopt, model_settings
from durax.convert.kept_tokenizer import stand_in
from durax.convert.maxtext.loading import MaxTextCheckpoint
from durax.convert.maxtext.store import find_store
from durax.convert.sources import Weights, maxtext_weights, open_weights, run_dir_of
from durax.model import Params
from durax.parallel.sharding import filled

logger = logging.getLogger(__name__)

State = dict[str, Any]


class Step(Protocol):
    """What is needed of the training step."""

    config: Config
    model: Any
    state_template: State

    def initial_state(self, params: Params) -> State: ...


class FirstState(NamedTuple):
    state: State
    step: int
    # That of the checkpoint whose full state this is. Empty means that the data starts afresh.
    progress: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Start:
    # With the architecture and the tokenizer that earlier weights bring.
    config: Config
    # For a run with no checkpoint of its own to restore. Every process calls it.
    load: Callable[[Step], FirstState]


def find_start(config: Config, saved: Mapping[str, Any] | None = None) -> Start:
    """`saved` is the config of the run's newest checkpoint, if it has one. No array is read yet."""
    weights_path, state_path = config.load_parameters_path, config.load_full_state_path
    if saved:
        # A resumed run needs its starting point no more, which may be gone by now.
        adopts = bool(weights_path or state_path)
        return Start(_continuing(config, stored(saved), config.run_dir, adopts), _random)
    if weights_path:
        weights = open_weights(weights_path, config)
        return Start(weights.adopt(config).portable(), functools.partial(_from_weights, weights))
    if state_path and (store := find_store(absolute(state_path))):
        maxtext = MaxTextCheckpoint(store, config)
        maxtext.check_full_state(config)
        config = maxtext_weights(maxtext).adopt(config).portable()
        return Start(config, functools.partial(_from_maxtext, maxtext))
    if state_path:
        checkpoint = open_checkpoint(state_path)
        theirs = stored(_settings_to_go_on_with(checkpoint, config))
        config = _continuing(config, theirs, run_dir_of(checkpoint), adopts=True)
        return Start(config, functools.partial(_from_checkpoint, checkpoint))
    return Start(config, _random)


def _settings_to_go_on_with(checkpoint: SavedCheckpoint, config: Config) -> dict[str, Any]:
    """The same campaign works out each phase's settings from the top-level ones again."""
    ours, theirs = config.phases, checkpoint.manifest.config.get("phases")
    is_same_campaign = ours and theirs and ours[0]["name"] == theirs[0]["name"]
    return checkpoint.manifest.config if is_same_campaign else checkpoint.config


def _continuing(config: Config, saved: dict[str, Any], run_dir: str, adopts: bool) -> Config:
    """The config for going on from a state that the run in `run_dir` saved."""
    if config.is_default("data_reading_version"):
        # The position in the data only means something if the files are read as they were.
        reading = {"data_reading_version": saved["data_reading_version"]}
        config = config.updated(reading, "the checkpoint")
    tokenizer = {key: saved[key] for key in TOKENIZER_KEYS}
    data = config.data
    if adopts and config.is_default("tokenizer_path"):
        data = data.model_copy(update=tokenizer)
    if run_dir and (kept := stand_in(data, run_dir)):
        tokenizer["tokenizer_path"] = kept
        config = config.updated({"tokenizer_path": kept}, DEFAULT if adopts else "the checkpoint")
    if not adopts:
        return config
    settings = model_settings(saved) | tokenizer
    return adopt(config, settings, "the checkpoint", overrules_preset=run_dir == config.run_dir)


def _random(step: Step) -> FirstState:
    with step.model.context():
        params = step.model.init(step.config.run.init_weights_seed)
    return FirstState(step.initial_state(params), 0, {})


def _from_weights(weights: Weights, step: Step) -> FirstState:
    with step.model.context():
        params = weights.load(step.model.template)
    return FirstState(step.initial_state(params), 0, {})


def _from_checkpoint(checkpoint: SavedCheckpoint, step: Step) -> FirstState:
    check_architecture(
        step.config, _settings_to_go_on_with(checkpoint, step.config), checkpoint.path
    )
    missing, template = checkpoint.missing(step.state_template), dict(step.state_template)
    if "average" in checkpoint.info.reasons:
        problem = "an average holds only weights. Use load_parameters_path"
        raise step.config.error(problem, "load_full_state_path")
    check_arrays_fit(step.config, checkpoint.manifest, template, checkpoint.path)
    if "ema" in missing:
        del template["ema"]  # the caller begins a moving average that the other run didn't keep
    state = checkpoint.load(template)
    return FirstState(state, checkpoint.info.step, checkpoint.progress)


def _from_maxtext(maxtext: MaxTextCheckpoint, step: Step) -> FirstState:
    template, number = step.state_template, maxtext.step
    state = _from_weights(maxtext_weights(maxtext), step).state
    opt_state = maxtext.with_moments(state["opt_state"], template["opt_state"], step.config)
    logger.warning(
        "Going on from MaxText's state after %d steps. Its place in the data doesn't carry over, "
        "so the data starts from the beginning.",
        number,
    )
    state |= {"opt_state": opt_state, "step": filled(template["step"], number)}
    return FirstState(state, number, {})
