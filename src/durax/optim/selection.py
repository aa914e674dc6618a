"""Picks parameters out of a nested dict, by names such as `layers/mlp/up/kernel`."""

import re
from collections.abc import Collection
from typing import Any

import jax
from flax import traverse_util

from durax.config import Config
from durax.model import Params


def by_name(tree: Params) -> dict[str, Any]:
    return traverse_util.flatten_dict(tree, sep="/")


def nested(named: dict[str, Any]) -> Params:
    return traverse_util.unflatten_dict(named, sep="/")


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def subset(tree: Params, like: Params) -> Params:
    """The entries of `tree` that `like` also has."""
    named = by_name(tree)
    return nested({name: named[name] for name in by_name(like)})


def merged(tree: Params, changes: Params) -> Params:
    """`tree`, with the entries that `changes` has replaced."""
    named = by_name(changes)
    return jax.tree.map_with_path(lambda path, old: named.get(name_of(path), old), tree)


def matching(config: Config, key: str, names: Collection[str]) -> set[str]:
    """The names that any of this key's regular expressions finds."""
    found: set[str] = set()
    for pattern in getattr(config, key):
        matches = {name for name in names if re.search(pattern, name)}
        if not matches and config.is_chosen(key):
            shown = ", ".join(sorted(names)[:40]) + (", ..." if len(names) > 40 else "")
            raise config.error(f"`{pattern}` matches no parameter. The names are: {shown}", key)
        found |= matches
    return found


def buffers(template: Params, layouts: Params) -> Params:
    """The part of the template that the model updates by itself."""
    kinds = {name: layout.kind for name, layout in by_name(layouts).items()}
    return nested({name: x for name, x in by_name(template).items() if kinds[name] == "buffer"})


def moving_buffers(template: Params, layouts: Params, trained: Params) -> Params:
    """The buffers that a step updates. A router's bias is frozen with its router."""
    frozen = by_name(template).keys() - by_name(trained).keys()
    at_rest = {
        n.replace("/router/kernel", "/routing_bias") for n in frozen if "/router/kernel" in n
    }
    named = by_name(buffers(template, layouts))
    return nested({name: leaf for name, leaf in named.items() if name not in at_rest})


def trainable(config: Config, template: Params, layouts: Params) -> Params:
    """The part of the template that gradients update: no buffer, and nothing frozen."""
    names = {name for name, layout in by_name(layouts).items() if layout.kind != "buffer"}
    if config.optimizer.trainable_parameters_mask:
        names = matching(config, "trainable_parameters_mask", names)
    return nested({name: leaf for name, leaf in by_name(template).items() if name in names})
