"""The tensors in a model's safetensors files, each read by itself from a disk or from gs://.

The `safetensors` package opens local files only, and gives NumPy no 8-bit floats.
"""

import json
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from durax import storage
from durax.convert.hf.folder import INDEX, WEIGHTS, fetched, read_json
from durax.data import hub
from durax.errors import InputError

FLOAT_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_TYPES = {"F32": "<f4", "BF16": ml_dtypes.bfloat16, "F16": "<f2"}
_TYPES |= {"F8_E4M3": ml_dtypes.float8_e4m3fn, "U8": np.uint8}
# A file begins with its header's length, which the format limits.
_LENGTH_BYTES, _MAX_HEADER_BYTES = 8, 10**8


class StoredTensor(NamedTuple):
    file: str
    start: int
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> np.ndarray:
        content = _read(self.file, self.start, _size(self.shape, self.dtype))
        return np.frombuffer(content, _TYPES[self.dtype]).reshape(self.shape)


def stored_tensors(location: str) -> dict[str, StoredTensor]:
    """Every tensor of the model, by `bare_name`. Outside the Hub, this reads headers only."""
    folder = location
    if location.startswith(hub.SCHEME):
        folder = str(hub.download(location, ["model*.safetensors", INDEX]))
    files = (f"{folder}/{name}" for name in _file_names(folder, location))
    return {bare_name(tensor.name): tensor for file in files for tensor in _tensors_in(file)}


def bare_name(name: str) -> str:
    """The name without the wrappers that depend on which class saved the model."""
    return re.sub(r"^((model|transformer|language_model)\.)+", "", name)


def _file_names(folder: str, location: str) -> list[str]:
    with storage.retryable(f"read {location}"):
        if storage.path(f"{folder}/{WEIGHTS}").exists():
            return [WEIGHTS]
    with fetched(folder, INDEX) as local:
        if not (local / INDEX).exists():
            raise InputError(
                f"{location} has no {WEIGHTS}. Durax never unpickles, so it can't read "
                "pytorch_model.bin: save the model again with transformers' save_pretrained."
            )
        files = read_json(local / INDEX).get("weight_map")
    if not isinstance(files, dict):
        raise InputError(f"{INDEX} in {location} has no weight_map from tensors to files")
    return sorted(set(map(str, files.values())))


def _tensors_in(file: str) -> list[StoredTensor]:
    with storage.retryable(f"read {file}"):
        if not storage.path(file).exists():
            raise InputError(f"{file} is missing")
        file_size = storage.path(file).stat().length
    try:
        return list(_read_header(file, file_size))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{file} is damaged: {error}") from None


def _read_header(file: str, file_size: int) -> Iterator[StoredTensor]:
    header_size = int.from_bytes(_read(file, 0, _LENGTH_BYTES), "little")
    if header_size > min(_MAX_HEADER_BYTES, file_size - _LENGTH_BYTES):
        raise ValueError("it doesn't begin as a safetensors file does")
    header, data_start = (
        json.loads(_read(file, _LENGTH_BYTES, header_size)),
        _LENGTH_BYTES + header_size,
    )
    header.pop("__metadata__", None)
    for name, entry in header.items():
        shape, dtype = tuple(map(int, entry["shape"])), str(entry["dtype"])
        start, end = (data_start + int(offset) for offset in entry["data_offsets"])
        if not data_start <= start <= end <= file_size:
            raise ValueError(f"it ends before the tensor {name} does")
        if dtype in _TYPES and end - start != _size(shape, dtype):
            raise ValueError(f"the bytes of {name} don't match its shape")
        yield StoredTensor(file, start, name, shape, dtype)


def _size(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * np.dtype(_TYPES[dtype]).itemsize


def _read(file: str, start: int, size: int) -> bytes:
    with storage.retryable(f"read {file}"), storage.path(file).open("rb") as stream:
        stream.seek(start)
        return bytes(stream.read(size))
