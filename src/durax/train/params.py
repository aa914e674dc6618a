"""Weights as a program outside the trainer holds them: a nested dict of NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from durax.errors import InputError
from durax.model import Params


def to_host(params: Params) -> Params:
    """A whole copy on every process, gathered an array at a time."""

    def fetch(array: jax.Array) -> np.ndarray:
        is_here = array.is_fully_addressable
        return np.array(array if is_here else multihost_utils.process_allgather(array, tiled=True))

    return jax.tree.map(fetch, params)


def checked_copy(given: Mapping[str, Any], template: Params) -> Params:
    """A copy in host memory, after every name, shape and number has been checked."""
    if not isinstance(given, Mapping):
        raise InputError("the parameters should be a nested dict, as get_params gives them")
    wanted, found = _by_name(template), _by_name(given)
    problems = [f"{name} is missing" for name in wanted if name not in found]
    problems += [f"the model has no {name}" for name in found if name not in wanted]
    for name in [name for name in wanted if name in found]:
        array = found[name] = np.asarray(found[name])
        if array.shape != wanted[name].shape:
            problems.append(f"{name} has shape {array.shape}, not {wanted[name].shape}")
        elif not jnp.issubdtype(wanted[name].dtype, jnp.floating):
            continue  # a buffer of a user's model, such as a mask
        elif not jnp.issubdtype(array.dtype, jnp.floating):
            problems.append(f"{name} holds {array.dtype}, not floating-point numbers")
        elif not np.abs(array).max() <= float(jnp.finfo(wanted[name].dtype).max):
            problems.append(f"{name} holds a non-finite number in {wanted[name].dtype}")
    if problems:
        raise InputError(f"these parameters don't fit the model: {'; '.join(problems)}")
    names = jax.tree.map_with_path(lambda path, _: "/".join(str(p.key) for p in path), template)
    return jax.tree.map(lambda name, leaf: found[name].astype(leaf.dtype), names, template)


def _by_name(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    named: dict[str, Any] = {}
    for key, value in tree.items():
        is_branch = isinstance(value, Mapping)
        named |= _by_name(value, f"{prefix}{key}/") if is_branch else {f"{prefix}{key}": value}
    return named
