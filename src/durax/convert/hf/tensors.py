"""Where each Hugging Face tensor lies in our stacked, fused parameters. Serves both directions."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict

from durax.config import ModelConfig
from durax.convert.hf.families import Family, Part, Whole
from durax.model.layer_kinds import layer_groups, layer_kinds


class Tensor(NamedTuple):
    """A tensor of the files, as a part of one block: a layer's or an expert's parameter."""

    name: str
    part: Part
    # How many axes of the part merge into each of the tensor's. The rest merge into its last.
    merged_axes: tuple[int, ...]
    transposed: bool = False

    def take(self, block: np.ndarray) -> np.ndarray:
        part = self.part(block)
        merged = part.reshape(self._merged_shape(part))
        return merged.T if self.transposed else merged

    def put(self, block: np.ndarray, tensor: np.ndarray) -> None:
        part = self.part(block)
        part[...] = (tensor.T if self.transposed else tensor).reshape(part.shape)

    def shape(self, block_shape: tuple[int, ...]) -> tuple[int, ...]:
        shape = self._merged_shape(self.part(np.broadcast_to(np.int8(0), block_shape)))
        return shape[::-1] if self.transposed else shape

    def _merged_shape(self, part: np.ndarray) -> tuple[int, ...]:
        sizes, rest = [], part.shape
        for count in self.merged_axes:
            sizes.append(math.prod(rest[:count]))
            rest = rest[count:]
        return (*sizes, math.prod(rest))


def flatten(params: Mapping[str, Any]) -> dict[str, Any]:
    return dict(flatten_dict(params, sep="/"))


def blocks(
    family: Family, model: ModelConfig, path: str, shape: tuple[int, ...]
) -> Iterator[tuple[tuple[int, ...], list[Tensor]]]:
    """The index of each block of the parameter at `path`, with the tensors that make it up."""
    group, _, within = path.partition("/")
    layers = layer_groups(model).get(group)
    if layers:
        kind = layer_kinds(model)[layers[0]]
        if kind.has_experts:
            within = within.replace("mlp/", "experts/")
        if kind.has_delta_net:
            within = within.replace("attention/", "delta_net/")
        path = f"layers/{within}"
    tensors = _tensors(family, path)
    for index in np.ndindex(shape[: tensors[0].name.count("{}")]):
        numbers = (layers[index[0]], *index[1:]) if layers else ()
        yield index, [tensor._replace(name=tensor.name.format(*numbers)) for tensor in tensors]


def _tensors(family: Family, path: str) -> list[Tensor]:
    """The tensors of one block, with {} in their names for its numbers."""
    module, _, kind = path.rpartition("/")
    names = family.modules.get(path) or family.modules[module]
    prefix = "" if module == "head" else family.prefix
    if isinstance(names, Whole):
        return [Tensor(prefix + names.name, names.view, (1,) * names.kept_axes)]

    parts = {names: lambda block: block} if isinstance(names, str) else names
    if kind in ("scale", "bias"):
        suffix = ".bias" if kind == "bias" else ".weight"
        return [Tensor(prefix + name + suffix, part, ()) for name, part in parts.items()]
    input_axes = 2 if module.endswith("/out") else 1  # heads, and the width of each
    transposed = path.startswith("layers/") and not family.stores_inputs_first
    return [
        Tensor(f"{prefix}{name}.weight", part, (input_axes,), transposed)
        for name, part in parts.items()
    ]
