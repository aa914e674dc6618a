"""Weights with another vocabulary or depth, or with experts or multi-token prediction added.

Where the model only grows, it computes what it did before. An array at a time is read and written.
"""

import functools
import logging
import time
from typing import Any

import jax
import numpy as np

from durax.checkpoint.manifest import Manifest, write_manifest
from durax.config import Config
from durax.config.config import absolute
from durax.config.files import default_settings
from durax.config.settings import Origin, SetBy, Setting
from durax.config.stored import storable
from durax.convert.architecture import EXPERT_KEYS, RESIZED_KEYS, obstacle_to_resizing
from durax.convert.depth import layer_sources, settings_for_depth, settings_for_kept_layers
from durax.convert.export import warn_if_not_exportable
from durax.convert.kept_tokenizer import keep_tokenizer
from durax.convert.maxtext import depth_and_experts, find_store
from durax.convert.selection import MODEL_PLUGINS, matching_tokenizer, template_in, unsharded
from durax.convert.sources import Weights, is_users_model, open_weights
from durax.convert.vocabulary import old_pieces
from durax.convert.weights_only import new_folder, write_arrays
from durax.data.tokenizer import load_tokenizer
from durax.errors import InputError
from durax.model import Model
from durax.model.layer_kinds import layer_groups, layer_kinds
from durax.model.params import by_name, nested
from durax.parallel.mesh import create_mesh

logger = logging.getLogger(__name__)

_TABLES = ("embedding/tokens", "head/kernel")
_VOCABULARY_KEYS = ("tokenizer_path", "tokenizer_type", "tiktoken_family")
_BALANCING_KEYS = ("load_balance_loss_weight", "routed_bias_update_rate")


def resize(config: Config, out: str) -> None:
    """`out` gets the weights of load_parameters_path, changed as the user's keys say."""
    out = absolute(out)
    old, weights = _open(config)
    new = _new_config(old, config)
    arrays = _Arrays(old, new, weights)
    warn_if_not_exportable(new)
    # The stored config of weights without a tokenizer has to say that its ids aren't bytes.
    has_tokenizer = not new.is_default("tokenizer_path")
    progress = {"resized": weights.source, "data": {"token_files": not has_tokenizer}}
    with new_folder(out):
        names = {f"params.{name.replace('/', '.')}": name for name in arrays.names}
        written = write_arrays(out, names, lambda name: arrays.make(names[name]))
        if has_tokenizer:
            keep_tokenizer(new, out)
        now, stored = time.time(), storable(new.portable())
        write_manifest(out, Manifest(0, ["resize"], {}, now, now, stored, progress, **written))


def _changing_keys(config: Config) -> list[str]:
    """The user's keys that describe the result, and not the source."""
    keys = list(filter(config.is_chosen, (*RESIZED_KEYS, *_BALANCING_KEYS, "keep_layers")))
    return [*keys, *_VOCABULARY_KEYS] if config.is_chosen("tokenizer_path") else keys


def _open(config: Config) -> tuple[Config, Weights]:
    """The weights, and their config without the changes."""
    path = config.checkpoint.load_parameters_path
    undone = {key: default_settings()[key] for key in _changing_keys(config)}
    if store := find_store(path):
        # The keys describe MaxText's checkpoint, but for what its arrays show.
        depth, has_experts = depth_and_experts(store)
        undone = {k: s for k, s in undone.items() if not (has_experts and k in EXPERT_KEYS)}
        depth = depth * config.model.base_num_decoder_layers // config.model.num_layers
        undone["base_num_decoder_layers"] = Setting(depth, Origin(path))
    config = unsharded(config.unchecked(undone)[0])
    weights = open_weights(path, config)
    saved = weights.checkpoint
    if saved and (is_users_model(saved) or any(saved.config.get(key) for key in MODEL_PLUGINS)):
        raise InputError(f"can't resize {weights.source}: it has modules of your own.")
    return weights.adopt(config), weights


def _new_config(old: Config, asked: Config) -> Config:
    given = {key: Setting(getattr(asked, key), asked.origins[key]) for key in _changing_keys(asked)}
    new = old.unchecked(given)[0]
    if obstacle := obstacle_to_resizing(old.model, new.model):
        raise new.error(*obstacle)

    implied: dict[str, Any] = {}
    if new.checkpoint.keep_layers:
        implied |= settings_for_kept_layers(old.model, new)
    else:
        implied |= settings_for_depth(old.model, new.model)
    if old.model.num_experts == 1 < new.model.num_experts:
        implied |= dict.fromkeys(_BALANCING_KEYS, "auto")  # a dense model's are 0
    if "tokenizer_path" in given and not old.is_default("tokenizer_path"):
        before, after = (load_tokenizer(each.data).vocab_size for each in (old, new))
        if after != before and not before < after <= old.model.vocab_size:  # which has spare rows
            implied["vocab_size"] = after
    left_open = {key: value for key, value in implied.items() if key not in given}
    new = new.updated(left_open, Origin("durax resize", SetBy.CHECKPOINT))
    if given.keys() & {"tokenizer_path", "vocab_size"} and not new.is_default("tokenizer_path"):
        matching_tokenizer(new)  # which has to fit
    return new


def _pieces_of_rows(old: Config, new: Config) -> list[list[int]]:
    """For each row of the new tables, the old rows whose mean it starts from."""
    pieces: list[list[int]] = []
    first_spare = 0
    if new.data != old.data and not old.is_default("tokenizer_path"):
        before = load_tokenizer(old.data)
        pieces, first_spare = old_pieces(before, load_tokenizer(new.data)), before.vocab_size
    # A row that is no token's stays as it is, unless it was one's.
    pieces += [[row] * (row >= first_spare) for row in range(len(pieces), new.model.vocab_size)]
    return [[row for row in rows if row < old.model.vocab_size] for rows in pieces]


class _Arrays:
    """Makes each of the new model's arrays."""

    def __init__(self, old: Config, new: Config, weights: Weights) -> None:
        self._old, self._new, self._weights = old.model, new.model, weights
        self._sources, self._pieces = layer_sources(old.model, new), _pieces_of_rows(old, new)
        self._gains_experts = old.model.num_experts == 1 < new.model.num_experts
        dtype = new.execution.weight_dtype if new.is_chosen("weight_dtype") else weights.dtype
        if self._gains_experts and new.model.routed_scaling_factor != 1:
            dtype = "float32"  # 16 bits would round the weights that are divided by it
        mesh = create_mesh(new, jax.local_devices(backend="cpu")[:1])
        old_model, self._model = Model(old, mesh), Model(new, mesh)
        self._stored, self._wanted = (
            by_name(template_in(dtype, m)) for m in (old_model, self._model)
        )
        self._seed, self.names = new.run.init_weights_seed, list(self._wanted)
        layers = [f"{layer}{'+' * is_copy}" for layer, is_copy in self._sources]
        counts = old_model.parameter_count, self._model.parameter_count
        logger.info("%s parameters become %s", *(f"{count:,}" for count in counts))
        logger.info("The layers start from %s (+ marks a copy that adds nothing)", " ".join(layers))

    def make(self, name: str) -> np.ndarray:
        if name in _TABLES:
            return _mixed_rows(self._read(name), self._pieces)
        array = np.empty(self._wanted[name].shape, self._wanted[name].dtype)
        read = functools.cache(self._read)
        for place, (old_name, old_place) in self._origins(name).items():
            # Each expert gets all of a dense MLP's array.
            array[place] = read(old_name)[old_place] if old_name else self._fresh[name][place]

        if self._gains_experts and "/mlp/shared/down/" in name:
            array[...] = 0
        elif self._gains_experts and "/mlp/down/" in name and not name.startswith("dense_"):
            array /= array.dtype.type(self._new.routed_scaling_factor)
        value = self._value_that_adds_nothing(name.partition("/")[2])
        for place, layer in enumerate(self._model.layer_indices(name) or ()):
            if value is not None and self._sources[layer].is_copy:
                array[place] = value
        return array

    def _origins(self, name: str) -> dict[Any, tuple[str | None, Any]]:
        """For each layer of an array, or for all of it: the old array, if any, and where in it."""
        layers = self._model.layer_indices(name)
        if layers is None:
            return {...: (name if name in self._stored else None, ...)}
        kinds, groups = layer_kinds(self._old), layer_groups(self._old)
        origins = {}
        for place, layer in enumerate(self._sources[each].layer for each in layers):
            group = kinds[layer].group
            old_name = f"{group}/{name.partition('/')[2]}"
            is_stored = old_name in self._stored
            origins[place] = old_name if is_stored else None, groups[group].index(layer)
        return origins

    def _read(self, name: str) -> np.ndarray:
        return np.asarray(by_name(self._weights.load(nested(self._stored), [name]))[name])

    @functools.cached_property
    def _fresh(self) -> dict[str, np.ndarray]:
        """As in a new model. A random router sends each expert other tokens, so they grow apart."""
        names = [n for n in self.names if not all(old for old, _ in self._origins(n).values())]
        with self._model.context():
            return by_name(jax.device_get(self._model.init(self._seed, names)))

    def _value_that_adds_nothing(self, part: str) -> float | None:
        """Of the last parameters before a layer's residual sums, or after. None for any other."""
        if part == "scalar":
            return 1.0
        # A norm would blow up the first small update of a projection of zeros before it.
        model, (module, _, kind) = self._new, part.rpartition("/")
        last = ["post_attention_norm"] if model.use_post_attn_norm else ["attention/out"]
        last += ["post_mlp_norm"] if model.use_post_ffw_norm else ["mlp/down", "mlp/shared/down"]
        if module not in last:
            return None
        return -1.0 if kind == "scale" and model.normalization_unit_offset else 0.0


def _mixed_rows(table: np.ndarray, pieces: list[list[int]]) -> np.ndarray:
    """A row without pieces is the mean of all, whose logit is then the mean of all logits."""
    rows = np.empty((len(pieces), table.shape[1]), table.dtype)
    rows[:] = table.mean(0, dtype=np.float64)
    for row, ids in enumerate(pieces):
        if ids:
            rows[row] = table[ids].mean(0, dtype=np.float64)
    return rows
