"""Reads MaxText's weights and Adam moments into our shardings. Each host reads its own shards."""

import logging
from typing import Any

import jax
import numpy as np
import tensorstore as ts
from flax.traverse_util import flatten_dict, unflatten_dict

from durax.config import Config, ModelConfig
from durax.convert.adoption import model_settings
from durax.convert.maxtext.layout import Arrays, Conversion, as_parameters, conversion, split_layers
from durax.convert.maxtext.store import EMBEDDING, Store
from durax.errors import InputError
from durax.model import Params
from durax.parallel import hosts
from durax.parallel.sharding import filled

logger = logging.getLogger(__name__)

_FAMILIES = "Durax reads MaxText's Llama, Mistral, Mixtral, Qwen 2.5 and 3, and Gemma 1 to 3."
# Our presets follow the published models. MaxText's of the same names differ in these keys.
_THEIR_PRESETS: dict[str, dict[str, Any]] = {
    "llama3.3-70b": {"rope_type": "default"},
    "mistral-7b": {"rope_max_timescale": 1e6, "sliding_window_size": 0},
    "mixtral-8x7b": {"load_balance_loss_weight": 0.0},
    "mixtral-8x22b": {"load_balance_loss_weight": 0.0},
    "qwen2.5-14b": {"normalization_layer_epsilon": 1e-6},
    "qwen3-30b-a3b": {"rope_max_timescale": 1e7, "load_balance_loss_weight": 0.0},
    "qwen3-235b-a22b": {"rope_max_timescale": 5e6, "load_balance_loss_weight": 0.0},
    "qwen3-480b-a35b": {"load_balance_loss_weight": 0.0},
}


class MaxTextCheckpoint:
    """It doesn't record its architecture, so the config supplies that."""

    def __init__(self, store: Store, config: Config) -> None:
        self.path, self._store = store.path, store
        self._params = store.open(store.prefix_of("params") or "")
        embedding = self._params[EMBEDDING]
        self.dtype: str = embedding.dtype.name
        self.settings = model_settings(config.values()) | _their_preset(config)
        self.settings["vocab_size"] = embedding.shape[0]
        self._model = ModelConfig(**config.model.model_dump() | self.settings)
        self._check_sizes(config, embedding.shape[1])
        if any("qkv_proj" in name for name in self._params):
            # With tensor parallelism, MaxText would have put each shard's q, k and v together.
            logger.warning("Reading fused_qkv weights as trained without tensor parallelism")
        if any(name.startswith("vision_") for name in self._params):
            logger.warning("Taking the text model of %s, without its vision encoder", self.path)

    def _check_sizes(self, config: Config, width: int) -> None:
        advice = "Give the model_name and the sizes that MaxText trained with"
        if self._model.mup_base_emb_dim:
            raise config.error("MaxText's weights have no such multipliers", "mup_base_emb_dim")
        if width != self._model.emb_dim:
            raise config.error(f"{self.path} has a width of {width}. {advice}", "base_emb_dim")
        self._parameters = self._arranged(self._params)
        if (depth := len(split_layers(self._params, width))) != self._model.num_layers:
            if any("self_attention_local" in name for name in self._params):
                advice = "MaxText counts Gemma 2's layers in pairs, and Durax one by one"
            problem = f"{self.path} has {depth} layers. {advice}"
            raise config.error(problem, "base_num_decoder_layers")

    def _arranged(self, arrays: Arrays) -> Arrays:
        try:
            return as_parameters(arrays, self._model)
        except (LookupError, ValueError):
            raise InputError(f"{self.path} has layers of another kind. {_FAMILIES}") from None

    def load_params(self, template: Params) -> Params:
        """The weights, in the template's shardings and types. Every process calls this."""
        leaves = flatten_dict(template, sep="/")
        self._compare(leaves)
        views = self._parameters
        params = {
            path: self._read(views[path], leaf, conversion(path, self._model, views))
            for path, leaf in leaves.items()
        }
        return dict(unflatten_dict(params, sep="/"))

    def _compare(self, leaves: dict[str, Any]) -> None:
        advice = f"The config should describe the model that MaxText trained. {_FAMILIES}"
        if extra := sorted(self._parameters.keys() - leaves.keys()):
            raise InputError(f"{self.path} has {extra[0]}, which this model lacks. {advice}")
        for path, leaf in leaves.items():
            if path not in self._parameters:
                raise InputError(f"{self.path} has nothing for this model's {path}. {advice}")
            if (shape := self._parameters[path].shape) != leaf.shape:
                problem = f"{self.path} gives {path} the shape {shape}, and the config {leaf.shape}"
                raise InputError(f"{problem}. {advice}")

    @property
    def step(self) -> int:
        """The number of updates, which is one more than the number in the folder's name."""
        return self._store.number("step")

    def check_full_state(self, config: Config) -> None:
        instead = "load_parameters_path takes the weights alone"
        if not self._store.prefix_of("opt_state", "nu") or "step" not in self._store.names:
            problem = f"{self.path} holds no Adam moments. {instead}"
            raise config.error(problem, "load_full_state_path")
        for key, needed in (
            ("opt_type", "adamw"),
            ("optimizer_factory", ""),
            ("enable_diloco", False),
        ):
            if getattr(config, key) != needed:
                raise config.error(
                    f"only plain AdamW goes on from MaxText's moments. {instead}", key
                )

    def with_moments(self, opt_state: Any, template: Any, config: Config) -> dict[str, Any]:
        """Our AdamW's state, with its zeros replaced an array at a time."""
        slots = flatten_dict(opt_state["slots"], sep="/")
        leaves = flatten_dict(template["slots"], sep="/")
        betas = {"mu": config.optimizer.adam_b1, "nu": config.optimizer.adam_b2}
        for power, moment in enumerate(betas, 1):
            prefix = self._store.prefix_of("opt_state", moment) or ""
            rule = prefix.partition(f".{moment}.")[0]
            count = self._store.number(f"{rule}.count")
            # AdamW is the first of a chain. adam_pax stands alone, and stores its moments with
            # their bias already corrected.
            bias = 1.0 if rule[-1].isdecimal() else 1 - betas[moment] ** count
            views = self._arranged(self._store.open(prefix))
            for name, leaf in leaves.items():
                path, _, slot = name.rpartition("/")
                if slot != moment:
                    continue
                if path not in views:
                    problem = f"{self.path} holds no moments for {path}"
                    raise config.error(problem, "load_full_state_path")
                # A weight that is some times larger has a gradient that many times smaller.
                factor = conversion(path, self._model, self._parameters).factor
                slots[name].delete()
                slots[name] = self._read(views[path], leaf, Conversion(bias / factor**power))
        return {"count": filled(template["count"], count), "slots": unflatten_dict(slots, sep="/")}

    def _read(self, view: ts.TensorStore, leaf: Any, change: Conversion) -> jax.Array:
        def bounds(index: Any) -> tuple[tuple[int, int], ...]:
            return tuple(
                part.indices(size)[:2] for part, size in zip(index, leaf.shape, strict=True)
            )

        # Devices that hold the same shard share one read.
        indices = leaf.sharding.addressable_devices_indices_map(leaf.shape).values()
        regions = {bounds(index): tuple(slice(*b) for b in bounds(index)) for index in indices}
        shards = {}

        def read() -> None:
            with self._store.reading():
                # In one batch, a stored chunk is fetched once, however many views lie in it.
                with ts.Batch() as batch:
                    reads = {at: view[region].read(batch=batch) for at, region in regions.items()}
                for at, region in regions.items():
                    factor = np.broadcast_to(np.float32(change.factor), leaf.shape)[region]
                    shard = reads.pop(at).result().astype(np.float32) * factor + change.offset
                    shards[at] = shard.astype(leaf.dtype, copy=False)

        hosts.together("MaxText checkpoint", read)
        array = jax.make_array_from_callback(leaf.shape, leaf.sharding, lambda i: shards[bounds(i)])
        # Waiting frees these buffers before the next parameter's are made.
        return array.block_until_ready()


def _their_preset(config: Config) -> dict[str, Any]:
    theirs = _THEIR_PRESETS.get(config.model.model_name, {})
    taken = {
        key: value
        for key, value in theirs.items()
        if config.is_default(key) or config.origins[key].is_preset
    }
    if taken:
        listed = ", ".join(f"{key}={value}" for key, value in taken.items())
        logger.warning("Using %s, as MaxText's own %s does", listed, config.model.model_name)
    return taken
