"""Which of a model's layers each layer of a shallower or a deeper one starts from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from durax.config import Config, ModelConfig
from durax.convert.architecture import repeated
from durax.convert.hf.family import shortest_period
from durax.model.layer_kinds import LayerKind, layer_kinds


class LayerSource(NamedTuple):
    layer: int
    is_copy: bool = False  # an added layer, which has to add nothing at first


def layer_sources(old: ModelConfig, config: Config) -> list[LayerSource]:
    """Every layer keeps its kind: its mixer, its window and its rotation."""
    before, after, named = _kinds(old, old), _kinds(config.model, old), config.keep_layers
    if named:
        if [before[layer] for layer in named] != after:
            problem = "the model's keys can't describe just these layers. Keep others"
            raise config.error(problem, "keep_layers", "base_num_decoder_layers")
        return [LayerSource(layer) for layer in named]
    if len(after) <= len(before):
        evenly = np.linspace(0, len(before) - 1, len(after))
        return [LayerSource(layer) for layer in _places(after, before, evenly)]

    places = _places(before, after, np.arange(len(before)) * len(after) // len(before))
    sources = []
    for place, kind in enumerate(after):
        alike = [layer for layer, each in enumerate(before) if each.group == kind.group]
        if not alike:
            problem = f"the model has no layer like layer {place}, so there is none to copy"
            raise config.error(problem, "base_num_decoder_layers", "mixer_pattern")
        latest = max((layer for layer in alike if places[layer] <= place), default=alike[0])
        sources.append(LayerSource(latest, is_copy=places[latest] != place))
    return sources


def _kinds(model: ModelConfig, old: ModelConfig) -> list[LayerKind]:
    """As they would be without new experts, which any dense layer can have."""
    if old.num_experts == 1:
        model = model.model_copy(update={"num_experts": 1, "first_num_dense_layers": 0})
    return layer_kinds(model)


def _places(few: Sequence[LayerKind], many: Sequence[LayerKind], wanted: np.ndarray) -> list[int]:
    """For each of the few, in order, a layer of its kind among the many, near where it is wanted.

    The few follow the same pattern as the many, or end as they do, so there is always room.
    """
    # Backwards: how late each may come, and still leave room for those after it.
    limits = [len(many)]
    for kind in reversed(few):
        limits.insert(0, max(place for place in range(limits[0]) if many[place] == kind))
    places = [-1]
    for kind, limit, aim in zip(few, limits, wanted, strict=False):
        open_places = [place for place in range(places[-1] + 1, limit + 1) if many[place] == kind]
        places.append(open_places[np.abs(np.array(open_places) - aim).argmin()])
    return places[1:]


def settings_for_depth(old: ModelConfig, new: ModelConfig) -> dict[str, Any]:
    """A Gemma 4, known by its layers' scalars, still ends with a global layer.

    transformers makes the last one global, so no other pattern could be exported.
    """
    ends_globally = not old.window(old.num_layers - 1)
    if not (old.use_layer_scalar and ends_globally and new.window(new.num_layers - 1)):
        return {}
    pattern = repeated(old.sliding_window_pattern, new.num_layers - 1) + "G"
    return {"sliding_window_pattern": shortest_period(pattern)}


def settings_for_kept_layers(old: ModelConfig, config: Config) -> dict[str, Any]:
    """The depth and the patterns of a model that has only the layers in `keep_layers`."""
    named = list(config.keep_layers)
    if named != sorted(set(named)) or named[-1] >= old.num_layers:
        problem = f"name layers from 0 to {old.num_layers - 1}, in order and each once"
        raise config.error(problem, "keep_layers")
    kinds = [layer_kinds(old)[layer] for layer in named]
    unrotated = (n for n, kind in enumerate(kinds, 1) if not (kind.rotates or kind.has_delta_net))
    settings: dict[str, Any] = {
        "base_num_decoder_layers": len(named) * old.base_num_decoder_layers // old.num_layers,
        "first_num_dense_layers": sum(layer < old.first_num_dense_layers for layer in named),
        "nope_layer_interval": next(unrotated, -1) if old.nope_layer_interval > 0 else -1,
    }
    for key in ("mixer_pattern", "sliding_window_pattern"):
        pattern = getattr(old, key)
        settings[key] = shortest_period("".join(pattern[layer % len(pattern)] for layer in named))
    return settings
