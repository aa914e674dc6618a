"""Arranges MaxText's arrays as our stacked, fused parameters. These are views: nothing is read."""

import collections
import itertools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorstore as ts

from durax.config import ModelConfig

Arrays = dict[str, ts.TensorStore]

EMBEDDING = "token_embedder.embedding"
_OUTSIDE_THE_LAYERS = {
    EMBEDDING: "embedding/tokens",
    "decoder.decoder_norm.scale": "final_norm/scale",
    "decoder.logits_dense.kernel": "head/kernel",
}
# Each family has its own names for the modules of a layer.
_MODULES = {
    "pre_self_attention_layer_norm": "attention_norm",
    "pre_self_attention_norm": "attention_norm",
    "self_attention": "attention",
    "post_self_attention_norm": "post_attention_norm",
    "post_self_attention_layer_norm": "mlp_norm",
    "pre_ffw_norm": "mlp_norm",
    "MoeBlock_0": "mlp",
    "moe_block": "mlp",
    "post_ffw_norm": "post_mlp_norm",
}
_RENAMED = {"mlp/wo": "mlp/down", "mlp/wi": "mlp/up", "mlp/gate": "mlp/router"}
# A scanned block is `layers`, `layers.layers_N` (Gemma 3), or `layers` with a local and a global
# half (Gemma 2). Layers that aren't scanned are `layers_N` or `layers_remainder.layers_N`.
_IN_A_LAYER = re.compile(
    r"decoder\.(?:(?P<scanned>layers)\.|layers_remainder\.)?(?:layers_(?P<number>\d+)\.)?"
    r"(?P<module>\w+?)(?P<half>_local|_global)?\.(?P<rest>.+)"
)


class Conversion(NamedTuple):
    """Our weight is theirs times `factor`, plus `offset`."""

    factor: np.ndarray | float = 1.0
    offset: float = 0.0


def split_layers(arrays: Arrays, width: int) -> list[Arrays]:
    """Each layer's arrays in order, by names such as attention/query/kernel."""
    groups: dict[tuple[bool, int, bool], Arrays] = collections.defaultdict(dict)
    for name, array in arrays.items():
        if name.startswith("decoder.layers") and (match := _IN_A_LAYER.fullmatch(name)):
            place = bool(match["scanned"]), int(match["number"] or 0), match["half"] == "_global"
            parts = [_MODULES.get(match["module"], match["module"]), *match["rest"].split(".")]
            # The experts' matrices have no module around them.
            kind = parts.pop() if parts[-1] in ("kernel", "bias", "scale") else "kernel"
            groups[place][f"{_RENAMED.get('/'.join(parts), '/'.join(parts))}/{kind}"] = array
    block = [groups[place] for place in sorted(groups) if place[0]]
    layers = []
    if block:
        shape = block[0]["attention_norm/scale"].shape
        axis = 1 if shape[0] == width else 0  # param_scan_axis
        for turn in range(shape[axis]):
            layers += [{n: a[ts.d[axis][turn]] for n, a in group.items()} for group in block]
    return layers + [groups[place] for place in sorted(groups) if not place[0]]


def as_parameters(arrays: Arrays, model: ModelConfig) -> Arrays:
    """By our parameters' paths. An array that has no place among them keeps its own name."""
    layers = [_fused(layer, model) for layer in split_layers(arrays, model.emb_dim)]
    stacked = {f"layers/{name}": ts.stack([layer[name] for layer in layers]) for name in layers[0]}
    others = {n: a for n, a in arrays.items() if not n.startswith(("decoder.layers", "vision_"))}
    others = {_OUTSIDE_THE_LAYERS.get(name, name): array for name, array in others.items()}
    if "head/kernel" in others:
        others["head/kernel"] = others["head/kernel"].T
    return stacked | others


def _fused(layer: Arrays, model: ModelConfig) -> Arrays:
    layer = dict(layer)
    if "mlp/wi_0/kernel" in layer:
        halves = [layer.pop("mlp/wi_0/kernel"), layer.pop("mlp/wi_1/kernel")]
        layer["mlp/up/kernel"] = ts.stack(halves, axis=halves[0].ndim - 1)
    for name in layer.keys() & {"attention/query_norm/scale", "attention/key_norm/scale"}:
        layer[name] = _in_our_rotary_order(layer[name], model)
    for kind in ("kernel", "bias"):
        if f"attention/qkv_proj/{kind}" in layer:
            whole = layer.pop(f"attention/qkv_proj/{kind}")
            cuts = 0, model.num_query_heads, model.num_query_heads + model.num_kv_heads, None
            parts = [whole[..., a:b, :].translate_to[0] for a, b in itertools.pairwise(cuts)]
        elif f"attention/query/{kind}" in layer:
            parts = [layer.pop(f"attention/{part}/{kind}") for part in ("query", "key", "value")]
        else:
            continue
        layer[f"attention/qkv/{kind}"] = _by_key_value_head(*parts, model=model)
    return layer


def _by_key_value_head(*parts: ts.TensorStore, model: ModelConfig) -> ts.TensorStore:
    """Three of `[..., heads, head_dim]` as one of `[..., kv_heads, queries + 2, head_dim]`."""
    query, key, value = parts
    query, key = (_in_our_rotary_order(part, model) for part in (query, key))

    def share(array: ts.TensorStore, head: int) -> ts.TensorStore:
        count = array.shape[-2] // key.shape[-2]
        return array[..., head * count : (head + 1) * count, :]

    heads = range(key.shape[-2])
    groups = [_joined([share(x, head) for x in (query, key, value)], -2) for head in heads]
    return ts.stack(groups, axis=query.ndim - 2)


def _in_our_rotary_order(heads: ts.TensorStore, model: ModelConfig) -> ts.TensorStore:
    """Under these types MaxText rotates neighbouring numbers together, and we the two halves."""
    if model.rope_type == "llama3.1" or (model.rope_type == "yarn" and model.rope_interleave):
        return _joined([heads[..., 0::2], heads[..., 1::2]], -1)
    return heads


def _joined(views: list[ts.TensorStore], axis: int) -> ts.TensorStore:
    # A slice of a TensorStore keeps its indices, so it doesn't start at 0.
    return ts.concat([view.translate_to[0] for view in views], axis % views[0].ndim)


def conversion(path: str, model: ModelConfig, parameters: Mapping[str, object]) -> Conversion:
    """MaxText folds some constants into its weights, which our model applies as it computes."""
    if path == "embedding/tokens" and model.scale_embeddings:
        return Conversion(factor=model.emb_dim**-0.5)
    if path.endswith("/scale") and model.normalization_unit_offset:
        return Conversion(offset=-1.0)
    # Qwen and Gemma 3, known by these parameters, scale their scores as we do.
    signs = ("layers/attention/qkv/bias", "layers/attention/query_norm/scale")
    scales_scores = model.model_name.startswith("qwen") or any(s in parameters for s in signs)
    if path == "layers/attention/qkv/kernel" and not scales_scores:
        scale = math.sqrt(model.query_pre_attn_scalar or model.head_dim)
        queries = model.num_query_heads // model.num_kv_heads
        return Conversion(factor=np.array([[scale]] * queries + [[1.0]] * 2, np.float32))
    return Conversion()
