"""The callbacks that a config asks for: progress, trackers, the profiler, status and uploads."""

import contextlib
from collections.abc import Iterator

from durax.callback import Callback
from durax.config import Config
from durax.convert.registry import open_registry
from durax.convert.registry.upload import Upload
from durax.logging.profiler import Profiler
from durax.logging.progress import Progress
from durax.logging.tensorboard import TensorBoard
from durax.logging.wandb import WeightsAndBiases


def built_in(config: Config, process_index: int) -> list[Callback]:
    """Process 0 gets them all. None imports a tracker's library before its own thread does."""
    if process_index != 0:
        return []
    with contextlib.ExitStack() as undo:
        callbacks = [undo.enter_context(contextlib.closing(each)) for each in _make(config)]
        undo.pop_all()
    return callbacks


def _make(config: Config) -> Iterator[Callback]:
    yield Progress(config.run.log_period)
    if config.run.enable_tensorboard:
        yield TensorBoard(config)
    if config.run.enable_wandb:
        yield WeightsAndBiases(config)
    if config.run.profiler:
        yield Profiler(config)
    if config.run.status_port is not None:
        from durax.logging.status_server import StatusServer

        yield StatusServer(config)
    if config.model_registry.registry:
        yield Upload(config, open_registry(config.model_registry.registry, config))
