"""Writes a checkpoint that holds only weights, and belongs to no run, an array at a time."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from durax import storage
from durax.checkpoint import store
from durax.checkpoint.manifest import take_inventory
from durax.checkpoint.snapshot import HostArray, describe
from durax.errors import InputError


@contextlib.contextmanager
def new_folder(out: str) -> Iterator[None]:
    """Refuses a folder that holds anything, and leaves it empty after a failure."""
    if storage.stat(out):
        raise InputError(f"--out {out} is a file. Give a new or an empty folder.")
    storage.make_folder(out)
    if held := storage.sizes(out):
        raise InputError(f"--out {out} holds {min(held)}. Give a new or an empty folder.")
    try:
        with storage.retryable(f"write {out}"):
            yield
    except BaseException:
        for name in storage.sizes(out):
            storage.remove(f"{out}/{name}")
        raise


def write_arrays(
    out: str, names: Iterable[str], make: Callable[[str], np.ndarray]
) -> dict[str, Any]:
    """Gives the manifest's `arrays` and `files`. The manifest is what makes it a checkpoint."""
    arrays: dict[str, dict[str, Any]] = {}
    tree: dict[str, HostArray] = {}
    for name in names:
        array = make(name)
        whole = HostArray(array.shape, array.dtype, array.shape, {(0,) * array.ndim: array}, {})
        arrays |= describe({name: whole})
        store.write_whole(out, {name: whole})
        tree[name] = dataclasses.replace(whole, shards={})
        del array, whole
    store.describe_tree(out, unflatten_dict(tree, sep="."))
    storage.write_atomically(f"{out}/commit_success.txt", b"Written by Durax.\n")
    return {"arrays": arrays, "files": take_inventory(out)}
