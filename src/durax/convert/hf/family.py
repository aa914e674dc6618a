"""What a family's entry holds, the spellings that most share, and where its tensors lie."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from durax.config import ModelConfig
from durax.convert.architecture import repeated
from durax.model.layer_kinds import LayerKind, depth_names, layers_by_path, predictor_kind

Json = Mapping[str, Any]
# Picks one tensor's share of a fused parameter. It returns a view, so import can write through it,
# or a list of views that the tensor holds one after another.
Part = Callable[[np.ndarray], np.ndarray | list[np.ndarray]]
Parts = Mapping[str, Part]


class Whole(NamedTuple):
    """A tensor that is no module's `weight` or `bias`: its full name, and how it lies."""

    name: str
    # How many axes of `view` merge into each of the tensor's. The rest merge into its last.
    merged_axes: tuple[int, ...] = ()
    view: Part = lambda block: block


Modules = Mapping[str, str | Whole | Parts | Callable[[ModelConfig], Parts]]


class Predictors(NamedTuple):
    """How a family stores multi-token prediction."""

    # Our modules, and their full names in the files. {} takes the layer's number.
    modules: Mapping[str, str]
    # Whether the numbers go on from the decoder's. If not, all depths have the same names for what
    # lies around their layer, so an export has room for one.
    follow_layers: bool

    def names(self, model: ModelConfig, index: int) -> dict[str, str]:
        number = index + (model.num_layers if self.follow_layers else 0)
        return {ours: theirs.format(number) for ours, theirs in self.modules.items()}


class ModelFamily(NamedTuple):
    architecture: str
    # Our options, and the keys of config.json that hold them.
    keys: Mapping[str, str]
    # What transformers assumes where config.json is silent.
    defaults: Json
    # Our modules, and their names in the files. Each {} takes a layer's or an expert's number.
    # Every group of layers is `layers` here, and `experts` and `delta_net` have their own entries.
    modules: Modules
    # Our options that every model of the family has.
    options: Json = MappingProxyType({})
    # Keys of config.json that the decoder can follow only at these values.
    supported: Json = MappingProxyType({})
    # The local and global layers of a config.json without `layer_types`.
    window_pattern: Callable[[Json], str] = lambda hf: "G"
    # What the tables can't say: further options from config.json, and further keys for it.
    read: Callable[[Json], Json] = lambda hf: {}
    write: Callable[[ModelConfig], Json] = lambda model: {}
    # How many times ours the family's balancing loss is, given our options. Ours is 1 at an even
    # load. transformers' counts each of a token's experts.
    balance_scale: Callable[[Json], int] = lambda options: options["num_experts_per_tok"]
    prefix: str = "model."
    gated: bool = True
    stores_inputs_first: bool = False
    heads_divide_width: bool = False
    # Whether local layers have a rotation of their own, which is never stretched.
    has_local_rope: bool = False
    predictors: Predictors | None = None


KEYS = {
    "vocab_size": "vocab_size",
    "base_emb_dim": "hidden_size",
    "base_mlp_dim": "intermediate_size",
    "base_num_decoder_layers": "num_hidden_layers",
    "base_num_query_heads": "num_attention_heads",
    "base_num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_activations": "hidden_act",
    "normalization_layer_epsilon": "rms_norm_eps",
    "logits_via_embedding": "tie_word_embeddings",
}
BIAS_KEYS = {"attention_bias": "attention_bias", "attention_output_bias": "attention_bias"}
EXPERT_KEYS = {
    "num_experts": "num_local_experts",
    "num_experts_per_tok": "num_experts_per_tok",
    "load_balance_loss_weight": "router_aux_loss_coef",
}
EXPERT_DEFAULTS = {"router_aux_loss_coef": 0.001}
DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4}
WINDOW_TYPES = {"L": "sliding_attention", "G": "full_attention"}
# The options of a model whose dense layers leave none for the experts that its config describes.
NO_EXPERTS = {
    "num_experts": 1,
    "num_experts_per_tok": 1,
    "first_num_dense_layers": 0,
    "shared_experts": 0,
    "shared_expert_gate": False,
    "routed_bias": False,
    "n_routing_groups": -1,
    "topk_routing_group": -1,
}


def without(keys: Mapping[str, str], *left_out: str) -> dict[str, str]:
    return {ours: theirs for ours, theirs in keys.items() if ours not in left_out}


def shortest_period(letters: str) -> str:
    periods = (letters[:size] for size in range(1, len(letters) + 1))
    return next(period for period in periods if repeated(period, len(letters)) == letters)


def read_layer_types(layer_types: Sequence[str], names: Mapping[str, str]) -> str:
    letters = {name: letter for letter, name in names.items()}
    for name in set(layer_types) - letters.keys():
        raise ValueError(f"the layer type `{name}` is not supported")
    return "".join(letters[name] for name in layer_types)


def dense_layers(model: ModelConfig) -> int:
    return model.first_num_dense_layers if model.num_experts > 1 else model.num_layers


def mlp(
    ours: str, theirs: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> Modules:
    return {
        f"{ours}/up": {
            f"{theirs}.{gate}": lambda fused: fused[..., 0, :],
            f"{theirs}.{up}": lambda fused: fused[..., 1, :],
        },
        f"{ours}/down": f"{theirs}.{down}",
    }


MODULES: Modules = {
    "embedding/tokens": "embed_tokens",
    "layers/attention_norm": "layers.{}.input_layernorm",
    "layers/attention/qkv": {
        "layers.{}.self_attn.q_proj": lambda fused: fused[..., :-2, :],
        "layers.{}.self_attn.k_proj": lambda fused: fused[..., -2, :],
        "layers.{}.self_attn.v_proj": lambda fused: fused[..., -1, :],
    },
    "layers/attention/qk": {
        "layers.{}.self_attn.q_proj": lambda fused: fused[..., :-1, :],
        "layers.{}.self_attn.k_proj": lambda fused: fused[..., -1, :],
    },
    "layers/attention/query_norm": "layers.{}.self_attn.q_norm",
    "layers/attention/key_norm": "layers.{}.self_attn.k_norm",
    "layers/attention/out": "layers.{}.self_attn.o_proj",
    "layers/mlp_norm": "layers.{}.post_attention_layernorm",
    **mlp("layers/mlp", "layers.{}.mlp"),
    **mlp("layers/experts", "layers.{}.mlp.experts.{}"),
    "layers/experts/router": "layers.{}.mlp.gate",
    "final_norm": "norm",
    "head": "lm_head",
}


class TensorView(NamedTuple):
    """A tensor of the files, as a part of one block: a layer's or an expert's parameter."""

    name: str
    part: Part
    # How many axes of the part merge into each of the tensor's. The rest merge into its last.
    merged_axes: tuple[int, ...]
    transposed: bool = False

    def take(self, block: np.ndarray) -> np.ndarray:
        pieces = [piece.reshape(self._merged_shape(piece)) for piece in self._pieces(block)]
        merged = np.concatenate(pieces, -1) if pieces[1:] else pieces[0]
        return merged.T if self.transposed else merged

    def put(self, block: np.ndarray, tensor: np.ndarray) -> None:
        rest = tensor.T if self.transposed else tensor
        for piece in self._pieces(block):
            own, rest = np.split(rest, [self._merged_shape(piece)[-1]], -1)
            piece[...] = own.reshape(piece.shape)

    def shape(self, block_shape: tuple[int, ...]) -> tuple[int, ...]:
        pieces = self._pieces(np.broadcast_to(np.int8(0), block_shape))
        shapes = [self._merged_shape(piece) for piece in pieces]
        shape = (*shapes[0][:-1], sum(each[-1] for each in shapes))
        return shape[::-1] if self.transposed else shape

    def _pieces(self, block: np.ndarray) -> list[np.ndarray]:
        part = self.part(block)
        return part if isinstance(part, list) else [part]

    def _merged_shape(self, part: np.ndarray) -> tuple[int, ...]:
        sizes, rest = [], part.shape
        for count in self.merged_axes:
            sizes.append(math.prod(rest[:count]))
            rest = rest[count:]
        return (*sizes, math.prod(rest))


def blocks(
    family: ModelFamily, model: ModelConfig, path: str, shape: tuple[int, ...]
) -> Iterator[tuple[tuple[int, ...], list[TensorView]]]:
    """The index of each block of the parameter at `path`, with the tensors that make it up."""
    tensors, numbers = _located(family, model, path)
    for index in np.ndindex(shape[: tensors[0].name.count("{}")]):
        labels = (numbers[index[0]], *index[1:]) if numbers else index
        yield index, [tensor._replace(name=tensor.name.format(*labels)) for tensor in tensors]


def _located(
    family: ModelFamily, model: ModelConfig, path: str
) -> tuple[list[TensorView], list[int]]:
    """The tensors of one block, and the numbers of the layers that the parameter stacks, if any."""
    if path.startswith("mtp/"):
        return _predictor_tensors(family, model, path), []
    group, _, within = path.partition("/")
    if layers := layers_by_path(model).get(group):
        return _layer_tensors(family, model, layers[0], within), layers[1]
    return _tensors(family, model, path), []


def _layer_tensors(
    family: ModelFamily, model: ModelConfig, kind: LayerKind, within: str
) -> list[TensorView]:
    if kind.has_experts:
        within = within.replace("mlp/", "experts/")
    if kind.has_delta_net:
        within = within.replace("attention/", "delta_net/")
    if model.attention_shape(is_local=kind.window > 0).shares_kv:
        within = within.replace("attention/qkv/", "attention/qk/")
    return _tensors(family, model, f"layers/{within}")


def _predictor_tensors(family: ModelFamily, model: ModelConfig, path: str) -> list[TensorView]:
    assert family.predictors
    _, depth, module, within = path.split("/", 3)
    name = family.predictors.names(model, depth_names(model).index(depth))[module]
    if module != "layer":
        merged_axes = () if within == "scale" else (1,)
        return [TensorView(f"{name}.weight", lambda block: block, merged_axes, module == "join")]
    tensors = _layer_tensors(family, model, predictor_kind(model), within)
    return [t._replace(name=t.name.replace(f"{family.prefix}layers.{{}}", name)) for t in tensors]


def _tensors(family: ModelFamily, model: ModelConfig, path: str) -> list[TensorView]:
    """The tensors of one block, with {} in their names for its numbers."""
    module, _, kind = path.rpartition("/")
    names = family.modules.get(path) or family.modules[module]
    prefix = "" if module == "head" else family.prefix
    if isinstance(names, Whole):
        return [TensorView(prefix + names.name, names.view, names.merged_axes)]

    if callable(names):
        names = names(model)
    parts = {names: lambda block: block} if isinstance(names, str) else names
    if kind in ("scale", "bias"):
        suffix = ".bias" if kind == "bias" else ".weight"
        return [TensorView(prefix + name + suffix, part, ()) for name, part in parts.items()]
    input_axes = 2 if module.endswith("/out") else 1  # heads, and the width of each
    transposed = path.startswith("layers/") and not family.stores_inputs_first
    return [
        TensorView(f"{prefix}{name}.weight", part, (input_axes,), transposed)
        for name, part in parts.items()
    ]
