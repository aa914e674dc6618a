"""Writing parameters as the config.json and safetensors files that transformers loads."""

import logging
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from durax.config import Config, ModelConfig
from durax.convert.hf.config import write_config
from durax.convert.hf.families import Family
from durax.convert.hf.folder import CONFIG, INDEX, WEIGHTS, write_json
from durax.convert.hf.tensors import Tensor, blocks, flatten
from durax.model.embedding import embedding_factor, logit_divisor

logger = logging.getLogger(__name__)

# One file's tensors are in memory beside the parameters.
MAX_FILE_BYTES = 2 * 10**9


def describe(config: Config) -> tuple[Family, dict[str, Any]]:
    """The family and config.json of the export, or an error that names what none can express."""
    return write_config(_as_exported(config))


def _as_exported(config: Config) -> Config:
    """Without what only training uses, and the factors that are folded into the weights."""
    return config.replace(normalize_embedding_logits=False, mup_base_emb_dim=None, mtp_num_layers=0)


def write_model(
    folder: Path,
    config: Config,
    params: Mapping[str, Any],
    special_ids: Mapping[str, int | None],
    written: Callable[[Path], None] = lambda file: None,
) -> None:
    """`written` hears of each finished file of tensors, and may take it away."""
    family, hf = describe(config)
    if config.model.mtp_num_layers:
        logger.info("The export leaves out the layers of multi-token prediction")
    kept = flatten({name: part for name, part in params.items() if name != "mtp"})
    leaves = {path: np.asarray(leaf) for path, leaf in sorted(kept.items())}
    leaves |= _with_factors_folded(leaves, config.model, _as_exported(config).model)
    dtype = leaves["embedding/tokens"].dtype.name
    # transformers 4 reads the type under the first name, and 5 under the second.
    types = {"torch_dtype": dtype, "dtype": dtype}
    write_json(folder / CONFIG, {**hf, "pad_token_id": None, **special_ids, **types})
    _write_tensors(folder, family, config.model, leaves, written)


def _with_factors_folded(
    leaves: Mapping[str, np.ndarray], model: ModelConfig, exported: ModelConfig
) -> dict[str, np.ndarray]:
    """No family divides its logits, but the norm before the head can do that."""

    def scaled(path: str, factor: float, offset: float = 0.0) -> dict[str, np.ndarray]:
        if factor == 1 or path not in leaves:
            return {}
        exact = (leaves[path].astype(np.float64) + offset) * factor - offset
        return {path: exact.astype(leaves[path].dtype)}

    table_factor = embedding_factor(model) / embedding_factor(exported)
    norm_factor = 1 / logit_divisor(model) / (table_factor if model.logits_via_embedding else 1)
    return {
        **scaled("embedding/tokens", table_factor),
        **scaled("final_norm/scale", norm_factor, float(model.normalization_unit_offset)),
        **scaled("final_norm/bias", norm_factor),
    }


def _write_tensors(
    folder: Path,
    family: Family,
    model: ModelConfig,
    leaves: Mapping[str, np.ndarray],
    written: Callable[[Path], None],
) -> None:
    groups: list[list[tuple[Tensor, np.ndarray]]] = []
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
        written(folder / name)
        file_of |= dict.fromkeys(arrays, name)
    if groups[1:]:
        size = sum(leaf.nbytes for leaf in leaves.values())
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": file_of})
