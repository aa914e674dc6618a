"""One configurable decoder."""

from durax.model.model import Model
from durax.model.params import Params

__all__ = ["Model", "Params"]
