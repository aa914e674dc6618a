"""The arrays of a checkpoint that MaxText wrote with Orbax, opened with TensorStore alone."""

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any

import tensorstore as ts

from durax import storage
from durax.checkpoint.files import names_in
from durax.checkpoint.manifest import MANIFEST
from durax.errors import InputError
from durax.storage.cloud import tensorstore_spec

EMBEDDING = "token_embedder.embedding"
_TREE = "_METADATA"
_MESH = "_sharding"
_HEAD_AXES = ("tensor", "autoregressive")
_ITEMS = "items"
# The status codes with which TensorStore says that the bytes are wrong, rather than out of reach.
_DAMAGE = ("DATA_LOSS", "FAILED_PRECONDITION", "INVALID_ARGUMENT", "NOT_FOUND", "OUT_OF_RANGE")


class Store:
    """`path` is the checkpoint's items/ folder."""

    def __init__(self, path: str) -> None:
        self.path = path
        with storage.retryable(f"read {path}"):
            content = storage.path(f"{path}/{_TREE}").read_bytes()
        try:
            tree = json.loads(content)
            paths = (entry["key_metadata"] for entry in tree["tree_metadata"].values())
            self.names = sorted(".".join(part["key"] for part in parts) for parts in paths)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise InputError(f"{path} is damaged: its {_TREE} lists no arrays.") from None
        self._driver = "zarr3" if tree.get("use_zarr3") else "zarr"

    def prefix_of(self, top: str, inner: str = "") -> str | None:
        """How the names begin in a model-shaped tree, such as `opt_state`'s `mu`."""
        for name in self.names:
            parts = name.split(".")
            if name.endswith(EMBEDDING) and parts[0] == top and (inner or top) in parts:
                return name.removesuffix(EMBEDDING)
        return None

    def open(self, prefix: str) -> dict[str, ts.TensorStore]:
        """The arrays whose names start with `prefix`, by the rest of their names. None is read."""
        spec = {"driver": self._driver, "fill_missing_data_reads": False}
        with self.reading():
            opening = {
                name.removeprefix(prefix): ts.open(spec, kvstore=self._database / f"{name}/")
                for name in self.names
                if name.startswith(prefix)
            }
            return {name: future.result() for name, future in opening.items()}

    def splits_fused_heads(self) -> bool:
        """Whether its run had fused_qkv, and a mesh that split the heads."""
        if not any("qkv_proj" in name for name in self.names) or _MESH not in names_in(self.path):
            return False
        with self.reading():
            shardings = json.loads(storage.path(f"{self.path}/{_MESH}").read_bytes())
        mesh = json.loads(next(iter(shardings.values())))
        axes = zip(mesh.get("axis_names", ()), mesh.get("shape", ()), strict=True)
        return any(size > 1 and axis.startswith(_HEAD_AXES) for axis, size in axes)

    def number(self, name: str) -> int:
        with self.reading():
            return int(self.open(name)[""].read().result())

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with storage.retryable(f"read {self.path}"):
            try:
                yield
            except ValueError as error:
                if not str(error).startswith(_DAMAGE):
                    raise
                cause = str(error).partition(" [")[0]  # what follows is TensorStore's own trace
                raise InputError(f"{self.path} is damaged or incomplete: {cause}") from None

    @functools.cached_property
    def _database(self) -> ts.KvStore:
        spec: dict[str, Any] = {"driver": "file", "path": f"{self.path}/"}
        if storage.is_remote(self.path):
            spec = tensorstore_spec(self.path)
        if "manifest.ocdbt" in names_in(self.path):
            spec = {"driver": "ocdbt", "base": spec}
        return ts.KvStore.open(spec).result()


def find_store(location: str) -> Store | None:
    """MaxText's checkpoint at checkpoints/N/items or checkpoints/N, or the newest of its run."""
    names = names_in(location)
    if MANIFEST in names:
        return None
    if _ITEMS in names:
        return _store_at(f"{location}/{_ITEMS}")
    if _TREE in names:
        # One of ours that has lost its manifest also looks like this, and is called damaged.
        with contextlib.suppress(InputError):
            store = Store(location)
            return store if store.prefix_of("params") else None
        return None
    if "checkpoints" in names:
        return find_store(f"{location}/checkpoints")
    for step in sorted(filter(str.isdecimal, names), key=int, reverse=True):
        if _ITEMS not in names_in(f"{location}/{step}"):
            return None
        items = f"{location}/{step}/{_ITEMS}"
        # On gs://, a save has its final name from the start.
        if not storage.is_remote(items) or "commit_success.txt" in names_in(items):
            return _store_at(items)
    return None


def _store_at(items: str) -> Store:
    if _TREE not in names_in(items):
        raise InputError(f"{items} is damaged or incomplete: {_TREE} is missing.")
    store = Store(items)
    if not store.prefix_of("params"):
        raise InputError(f"{items} is no checkpoint of MaxText's: it has no {EMBEDDING}.")
    return store
