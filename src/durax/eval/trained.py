"""Opens trained weights for scoring, on whatever devices are here."""

import logging

from durax.config import Config
from durax.convert.selection import select_weights, unsharded
from durax.convert.sources import Weights
from durax.errors import ConfigError
from durax.model.user_model import AnyModel, load_model
from durax.parallel.mesh import create_mesh
from durax.parallel.runtime import start_runtime

logger = logging.getLogger(__name__)


def open_trained(config: Config) -> tuple[Config, AnyModel, Weights]:
    """The config with the weights' own settings, their model, and the weights, still unread."""
    start_runtime(config)
    config, weights = select_weights(config)
    try:
        mesh = create_mesh(config)
    except ConfigError:
        logger.warning("The config's mesh doesn't fit the devices here. Using FSDP over all.")
        config = unsharded(config)
        mesh = create_mesh(config)
    return config, load_model(config, mesh), weights
