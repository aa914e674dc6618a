"""What differs from layer to layer, and the groups in which the layers' parameters are stacked."""

from collections.abc import Sequence
from typing import NamedTuple

from durax.config import ModelConfig


class LayerKind(NamedTuple):
    # Layers of one group have parameters of the same shapes, and are stacked under this name.
    group: str
    has_delta_net: bool
    has_experts: bool
    window: int  # tokens that attention sees; 0 for all
    rotates: bool


def layer_kinds(config: ModelConfig) -> list[LayerKind]:
    has_two_shapes = config.has_two_attention_shapes  # slow, and a plan's search comes here often
    return [_kind(config, layer, has_two_shapes) for layer in range(config.num_layers)]


def _kind(config: ModelConfig, layer: int, has_two_shapes: bool) -> LayerKind:
    is_leading = layer < config.first_num_dense_layers
    has_experts = config.num_experts > 1 and not is_leading
    prefix = "dense_" if is_leading else ""
    if config.mixer_pattern[layer % len(config.mixer_pattern)] == "D":
        return LayerKind(f"{prefix}delta_layers", True, has_experts, window=0, rotates=False)
    interval = config.nope_layer_interval
    skips_rotation = interval > 0 and (layer + 1) % interval == 0
    rotates = config.rope_type != "none" and not skips_rotation
    if has_two_shapes and not config.window(layer):
        prefix += "global_"
    return LayerKind(f"{prefix}layers", False, has_experts, config.window(layer), rotates)


def predictor_kind(config: ModelConfig) -> LayerKind:
    """Of the layers of multi-token prediction."""
    rotates = config.rope_type != "none"
    return LayerKind("mtp", False, config.num_experts > 1, window=0, rotates=rotates)


def depth_names(config: ModelConfig) -> list[str]:
    return [f"depth_{depth}" for depth in range(1, config.mtp_num_layers + 1)]


def layer_groups(config: ModelConfig) -> dict[str, list[int]]:
    """Each group's name, and the numbers of the layers that it stacks."""
    groups: dict[str, list[int]] = {}
    for layer, kind in enumerate(layer_kinds(config)):
        groups.setdefault(kind.group, []).append(layer)
    return groups


def layers_by_path(config: ModelConfig) -> dict[str, tuple[LayerKind, list[int]]]:
    """The kind and numbers of the layers under each path. Multi-token prediction's count on."""
    kinds = layer_kinds(config)
    found = {group: (kinds[numbers[0]], numbers) for group, numbers in layer_groups(config).items()}
    for number, name in enumerate(depth_names(config), config.num_layers):
        found[f"mtp/{name}/layer"] = predictor_kind(config), [number]
    return found


def period(kinds: Sequence[LayerKind]) -> int:
    """The fewest layers after which the kinds repeat."""
    return next(size for size in range(1, len(kinds) + 1) if kinds[size:] == kinds[:-size])


def pattern_period(config: ModelConfig) -> int:
    """The period of the layers after the leading dense ones."""
    return period(layer_kinds(config)[config.first_num_dense_layers :])
