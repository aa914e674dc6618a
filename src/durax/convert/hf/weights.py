"""Between safetensors files and our stacked parameters. Reading takes a layer's worth at a time."""

import logging
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors.numpy import save_file

from durax.config import ModelConfig
from durax.convert.hf.config import read_config
from durax.convert.hf.family import ModelFamily, TensorView, blocks
from durax.convert.hf.files import CONFIG, INDEX, WEIGHTS, folder_with, read_json, write_json
from durax.convert.hf.stored_tensors import (
    FLOAT_TYPES,
    FloatTensor,
    bare_name,
    dequantized,
    fp8_block,
    stored_tensors,
    tensor_names,
    with_experts_apart,
)
from durax.errors import InputError

logger = logging.getLogger(__name__)

Tensors = dict[str, FloatTensor]

# In an export, one file's tensors are in memory beside the parameters.
MAX_FILE_BYTES = 2 * 10**9
# Old files hold masks and rotary frequencies, which follow from the config.
_DERIVED = re.compile(r".*(\.attn\.(masked_)?bias|rotary_emb\.inv_freq)")
_OTHER_SENSES = {
    "vision tower": ("vision_tower.", "multi_modal_projector.", "embed_vision.", "visual."),
    "audio tower": ("audio_tower.", "embed_audio."),
}


def load_params(
    location: str, family: ModelFamily, template: Mapping[str, Any], only: Collection[str] = ()
) -> dict[str, Any]:
    """The model's weights, or `only` those so named, with the template's shardings and types."""
    leaves = flatten_dict(template, sep="/")
    model, stored = _open(location)
    model = model.model_copy(update={"mtp_num_layers": len(template.get("mtp", ()))})
    stored = _parameters(_without_spare_predictors(stored, family, model), location, family, model)
    _check(location, family, model, leaves, stored)
    # A parameter exists twice for a moment, which costs least while few others are loaded.
    paths = sorted(only or leaves, key=lambda path: -leaves[path].size)
    params = {path: _load_leaf(family, model, path, leaves[path], stored) for path in paths}
    return dict(unflatten_dict(params, sep="/"))


def predictor_count(location: str, family: ModelFamily, options: Mapping[str, Any]) -> int:
    """The layers of multi-token prediction. config.json may state some that were never saved."""
    if not family.predictors:
        return 0
    return _count_predictors(tensor_names(location), family, ModelConfig.model_construct(**options))


def _count_predictors(names: Collection[str], family: ModelFamily, model: ModelConfig) -> int:
    count = 0
    while family.predictors:
        layer = bare_name(family.predictors.names(model, count)["layer"])
        if f"{layer}.input_layernorm.weight" not in names:
            break
        count += 1
    return count


def stored_dtype(location: str) -> str:
    """The type that holds every weight exactly. config.json often states another."""
    # Buffers are float32 whatever the others are.
    types = {
        tensor.dtype
        for name, tensor in _open(location)[1].items()
        if not name.endswith(("e_score_correction_bias", "layer_scalar"))
    }
    return FLOAT_TYPES.get(types.pop(), "float32") if len(types) == 1 else "float32"


def _open(location: str) -> tuple[ModelConfig, Tensors]:
    """The options in config.json, which say where each layer is stacked, and the tensors."""
    hf = read_json(f"{folder_with(location, CONFIG)}/{CONFIG}")
    family, options = read_config(hf, location)
    stored = {k: v for k, v in stored_tensors(location).items() if not _DERIVED.fullmatch(k)}
    if "layers/experts/up/kernel" not in family.modules:  # which would be all of them in one
        stored = with_experts_apart(stored)
    return ModelConfig.model_construct(**options), dequantized(stored, fp8_block(hf))


def _without_spare_predictors(stored: Tensors, family: ModelFamily, model: ModelConfig) -> Tensors:
    """Without the layers that the user dropped, and the copies of the embedding and the head."""
    if not family.predictors:
        return stored
    wanted, spare = set[str](), set[str]()
    for index in range(_count_predictors(stored, family, model)):
        for module, name in family.predictors.names(model, index).items():
            is_wanted = index < model.mtp_num_layers and module not in ("embedding", "head")
            (wanted if is_wanted else spare).add(f"{bare_name(name)}.")
    prefixes = tuple(spare - wanted)
    return {name: tensor for name, tensor in stored.items() if not name.startswith(prefixes)}


def _parameters(stored: Tensors, location: str, family: ModelFamily, model: ModelConfig) -> Tensors:
    for part, prefixes in _OTHER_SENSES.items():
        if any(name.startswith(prefixes) for name in stored):
            logger.warning("Taking the text model of %s, without its %s", location, part)
            stored = {k: v for k, v in stored.items() if not k.startswith(prefixes)}
    # A tied matrix may be stored under either name, or both.
    if model.logits_via_embedding and (head := stored.pop("lm_head.weight", None)):
        embedding = stored.setdefault(f"{family.modules['embedding/tokens']}.weight", head)
        if embedding is not head and not np.array_equal(embedding.read(), head.read()):
            raise InputError(
                f"{location} says tie_word_embeddings, but {head.name} differs from "
                f"{embedding.name}. Set tie_word_embeddings to false in its config.json."
            )
    return stored


def _check(
    location: str,
    family: ModelFamily,
    model: ModelConfig,
    leaves: Mapping[str, Any],
    stored: Tensors,
) -> None:
    expected = {
        bare_name(tensor.name): tensor.shape(leaf.shape[len(index) :])
        for path, leaf in leaves.items()
        for index, tensors in blocks(family, model, path, leaf.shape)
        for tensor in tensors
    }
    if leftover := [stored[name].name for name in stored.keys() - expected.keys()]:
        raise InputError(
            f"{location} has tensors that its {family.architecture} doesn't use: {_some(leftover)}"
        )
    if missing := expected.keys() - stored.keys():
        raise InputError(f"{location} lacks the tensors {_some(missing)}")
    for name, shape in expected.items():
        tensor = stored[name]
        if tensor.shape != shape:
            raise InputError(
                f"{tensor.name} in {location} has the shape {list(tensor.shape)}, "
                f"but config.json makes it {list(shape)}"
            )
        if tensor.dtype not in FLOAT_TYPES:
            raise InputError(
                f"{tensor.name} in {location} is {tensor.dtype}, not {', '.join(FLOAT_TYPES)}"
            )


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(sorted(names)[:5]) + more


def _load_leaf(
    family: ModelFamily, model: ModelConfig, path: str, leaf: Any, stored: Tensors
) -> jax.Array:
    def bounds(slices: Any) -> tuple[range, ...]:
        return tuple(range(size)[piece] for piece, size in zip(slices, leaf.shape, strict=True))

    # Devices that hold the same shard share one buffer here.
    regions = set(map(bounds, leaf.sharding.addressable_devices_indices_map(leaf.shape).values()))
    shards = {region: np.empty(tuple(map(len, region)), leaf.dtype) for region in regions}
    for index, tensors in blocks(family, model, path, leaf.shape):
        holders = [r for r in regions if all(i in axis for i, axis in zip(index, r, strict=False))]
        if not holders:
            continue
        block = np.empty(leaf.shape[len(index) :], leaf.dtype)
        for tensor in tensors:
            tensor.put(block, stored[bare_name(tensor.name)].read())
        for region in holders:
            place = tuple(i - axis.start for i, axis in zip(index, region, strict=False))
            within = tuple(slice(axis.start, axis.stop) for axis in region[len(index) :])
            shards[region][place] = block[within]
    array = jax.make_array_from_callback(leaf.shape, leaf.sharding, lambda s: shards[bounds(s)])
    # Waiting frees these buffers before the next parameter's are made.
    return array.block_until_ready()


def write_tensors(
    folder: Path, family: ModelFamily, model: ModelConfig, leaves: Mapping[str, np.ndarray]
) -> Iterator[Path]:
    """Yields each finished file of tensors, which may then be taken away. Needs config.json."""
    groups: list[list[tuple[TensorView, np.ndarray]]] = []
    room = 0
    for path, leaf in leaves.items():
        for index, tensors in blocks(family, model, path, leaf.shape):
            block = leaf[index]
            if block.nbytes > room:
                groups.append([])
                room = MAX_FILE_BYTES
            groups[-1] += [(tensor, block) for tensor in tensors]
            room -= block.nbytes

    file_of: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        name = f"model-{number:05}-of-{len(groups):05}.safetensors" if groups[1:] else WEIGHTS
        # safetensors writes an array's memory as it lies, whatever its strides say.
        arrays = {tensor.name: np.ascontiguousarray(tensor.take(block)) for tensor, block in group}
        save_file(arrays, folder / name, metadata={"format": "pt"})
        # It also makes the file readable by its owner alone.
        shutil.copymode(folder / CONFIG, folder / name)
        yield folder / name
        file_of |= dict.fromkeys(arrays, name)
    if groups[1:]:
        size = sum(leaf.nbytes for leaf in leaves.values())
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": file_of})
