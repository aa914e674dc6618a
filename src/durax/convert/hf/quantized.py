"""Published 8-bit and 4-bit weights, as the float tensors that they stand for."""

from collections.abc import Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np

from durax.convert.hf.families import Json
from durax.convert.hf.stored import FLOAT_TYPES, StoredTensor
from durax.errors import InputError

# The values of the four-bit float E2M1, by their bits.
_FP4_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_FP4 = np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES])


class BlockFp8(NamedTuple):
    """DeepSeek's and Kimi's matrices: 8-bit floats, and one scale for each block of them."""

    name: str
    shape: tuple[int, ...]
    values: StoredTensor
    scales: StoredTensor
    block: tuple[int, ...]
    # What their makers' own conversion gives.
    dtype: str = "BF16"

    def read(self) -> np.ndarray:
        # The last block along each axis may be a partial one.
        rows, columns = (
            np.arange(n) // size for n, size in zip(self.shape, self.block, strict=True)
        )
        scales = self.scales.read().astype(np.float32)
        return np.multiply(self.values.read().astype(np.float32), scales[rows][:, columns])


class Mxfp4(NamedTuple):
    """gpt-oss's experts: two 4-bit floats a byte, and a power of two for each block of inputs."""

    name: str
    shape: tuple[int, ...]  # [experts, inputs, outputs]
    blocks: StoredTensor  # [experts, outputs, blocks, bytes]
    exponents: StoredTensor  # [experts, outputs, blocks]
    # This holds each value exactly.
    dtype: str = "BF16"

    def read(self) -> np.ndarray:
        experts = np.empty(self.shape, ml_dtypes.bfloat16)
        for expert, packed, exponents in zip(
            experts, self.blocks.read(), self.exponents.read(), strict=True
        ):
            pairs = _FP4[np.stack([packed & 15, packed >> 4], axis=-1)]
            values = np.ldexp(pairs, exponents[..., None, None].astype(np.int32) - 127)
            expert[...] = values.reshape(len(values), -1).T
        return experts


FloatTensor = StoredTensor | BlockFp8 | Mxfp4


def fp8_block(hf: Json) -> tuple[int, ...]:
    """The block that each fp8 scale covers. Raises a ValueError for any method but ours."""
    quantization = hf.get("quantization_config")
    if not quantization or quantization.get("quant_method") == "mxfp4":
        return ()
    block = tuple(map(int, quantization.get("weight_block_size") or ()))
    if quantization.get("quant_method") != "fp8" or len(block) != 2 or min(block) < 1:
        raise ValueError(
            "its quantization_config is neither block fp8 nor mxfp4. Use the unquantized model"
        )
    return block


def dequantized(
    stored: Mapping[str, StoredTensor], block: tuple[int, ...]
) -> dict[str, FloatTensor]:
    """The same tensors, with each quantized one and its scales as one."""
    tensors: dict[str, FloatTensor] = dict(stored)
    for name, tensor in stored.items():
        if block and tensor.dtype == "F8_E4M3" and (scales := stored.get(f"{name}_scale_inv")):
            blocks = tuple(-(-n // size) for n, size in zip(tensor.shape, block, strict=False))
            _check(scales, len(tensor.shape) == 2 and scales.dtype in FLOAT_TYPES, blocks)
            tensors[name] = BlockFp8(tensor.name, tensor.shape, tensor, scales, block)
            del tensors[f"{name}_scale_inv"]
        plain = name.removesuffix("_blocks")
        if plain != name and (scales := stored.get(f"{plain}_scales")):
            are_bytes = tensor.dtype == scales.dtype == "U8"
            _check(scales, len(tensor.shape) == 4 and are_bytes, tensor.shape[:-1])
            experts, outputs, count, width = tensor.shape
            tensors[plain] = Mxfp4(
                tensor.name, (experts, 2 * count * width, outputs), tensor, scales
            )
            del tensors[name], tensors[f"{plain}_scales"]
    return tensors


def _check(scales: StoredTensor, is_usual: bool, shape: tuple[int, ...]) -> None:
    if not is_usual or scales.shape != shape:
        raise InputError(
            f"{scales.name} in {scales.file}, {scales.dtype} of shape {list(scales.shape)}, "
            "doesn't match the blocks of its weights"
        )
