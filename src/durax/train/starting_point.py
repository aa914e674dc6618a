"""The state that a run starts from: random weights, earlier weights, or another run's state."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from durax.checkpoint.architecture import check_arrays_fit
from durax.checkpoint.manifest import DamageError
from durax.checkpoint.reading import SavedCheckpoint
from durax.config import Config
from durax.convert.maxtext import MaxTextCheckpoint
from durax.convert.sources import Weights, maxtext_weights
from durax.errors import DuraxError, InputError
from durax.model import Params
from durax.parallel.sharding import filled
from durax.train.resolve import begin, open_start, resume
from durax.train.resume import trunk_progress

logger = logging.getLogger(__name__)

State = dict[str, Any]
Source = Weights | MaxTextCheckpoint | SavedCheckpoint | None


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
    config: Config  # resolved
    # The state that the run began with, also if it has since been resumed. Every process calls it.
    load: Callable[[Step], FirstState]


def find_start(config: Config, saved: Mapping[str, Any] | None = None) -> Start:
    """`saved` is the config of the run's newest checkpoint, if it has one. No array is read yet."""
    if saved:
        config = resume(config, saved)
        return Start(config, functools.partial(_load_again, config))
    config, source = begin(config)
    return Start(config, functools.partial(_load, source))


def _load_again(config: Config, step: Step) -> FirstState:
    try:
        return _load(open_start(config), step)
    except (InputError, DamageError) as error:
        start = config.load_parameters_path or config.load_full_state_path
        raise DuraxError(f"the run began from {start}, and can't go back there: {error}") from None


def _load(source: Source, step: Step) -> FirstState:
    if isinstance(source, Weights):
        return _from_weights(source, step)
    if isinstance(source, SavedCheckpoint):
        return _from_checkpoint(source, step)
    if isinstance(source, MaxTextCheckpoint):
        return _from_maxtext(source, step)
    with step.model.context():
        params = step.model.init(step.config.run.init_weights_seed)
    return FirstState(step.initial_state(params), 0, {})


def _from_weights(weights: Weights, step: Step) -> FirstState:
    with step.model.context():
        params = weights.load(step.model.template)
    return FirstState(step.initial_state(params), 0, {})


def _from_checkpoint(checkpoint: SavedCheckpoint, step: Step) -> FirstState:
    missing, template = checkpoint.missing(step.state_template), dict(step.state_template)
    check_arrays_fit(step.config, checkpoint.manifest, template, checkpoint.path)
    if "ema" in missing:
        del template["ema"]  # the caller begins a moving average that the other run didn't keep
    state = checkpoint.load(template)
    return FirstState(state, checkpoint.info.step, trunk_progress(checkpoint))


def _from_maxtext(maxtext: MaxTextCheckpoint, step: Step) -> FirstState:
    template, number = step.state_template, maxtext.step
    state = _from_weights(maxtext_weights(maxtext), step).state
    opt_state = maxtext.with_moments(state["opt_state"], template["opt_state"], step.config)
    logger.info(
        "Going on from MaxText's state after %d steps. Its place in the data doesn't carry over, "
        "so the data starts from the beginning.",
        number,
    )
    state |= {"opt_state": opt_state, "step": filled(template["step"], number)}
    return FirstState(state, number, {})
