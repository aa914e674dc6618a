"""Whether a saved state fits the model and the optimizer of a config."""

from typing import Any

from durax.checkpoint.manifest import Manifest
from durax.checkpoint.snapshot import named_leaves
from durax.config import Config, stored

# These may change while the arrays stay the same, as when a user's module is renamed.
_KEYS_THAT_SHAPE_ARRAYS = (
    "model_factory",
    "attention_factory",
    "mlp_factory",
    "optimizer_factory",
    "trainable_parameters_mask",
    "enable_diloco",
)


def check_arrays_fit(config: Config, manifest: Manifest, template: Any, source: str) -> None:
    """If the checkpoint lacks an array of `template`, name the changed key that is behind it."""
    shapes = {name: tuple(array["shape"]) for name, array in manifest.arrays.items()}
    needed = named_leaves({name: part for name, part in template.items() if name != "ema"})
    if any(shapes.get(name) != leaf.shape for name, leaf in needed.items()):
        values, saved = config.values(), stored(manifest.config)
        for key in _KEYS_THAT_SHAPE_ARRAYS:
            if saved[key] != values[key]:
                shown = '""' if saved[key] == "" else saved[key]
                problem = f"{source} was saved with {key}={shown}"
                raise config.error(f"{problem}. Use that value, or another run_name.", key)
