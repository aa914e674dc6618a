"""How the model runs on this hardware: what each `auto` in the config comes to."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from durax.config import Config
from durax.kernels.attention import choose_kernel
from durax.parallel.accelerators import flag_names
from durax.parallel.sharding import RULES

_ATTENTION = ("qkv_proj", "out_proj")
# The named activations that each policy keeps for the backward pass. It recomputes the rest.
SAVED_ACTIVATIONS = {
    "minimal_with_context": (*_ATTENTION, "context", "mlpwi", "mlpwo"),
    "minimal": (*_ATTENTION, "mlpwi", "mlpwo"),
    "save_dot_with_context_except_mlp": (*_ATTENTION, "context"),
    "save_dot_except_mlpwi": (*_ATTENTION, "mlpwo"),
    "save_dot_except_mlp": _ATTENTION,
    "save_qkv_proj": ("qkv_proj",),
    "save_out_proj": ("out_proj",),
    "full": (),
}
# What `auto` lets activations take: about a third of the platform's smallest usual memory.
_ACTIVATION_BYTES = {"cpu": 4e9, "tpu": 5e9, "gpu": 12e9}

_LONE_CPU_OPTIONS = {
    # Each large operation already uses every core, so running several at once only costs memory.
    # Not for a mesh: it puts collectives behind loops, where devices race and can deadlock.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_prefer_vector_width": 512,
}


@dataclasses.dataclass(frozen=True)
class Execution:
    platform: str
    dtype: Any
    attention: str
    remat_policy: str
    scan_layers: bool
    loss_chunk_tokens: int
    compiler_options: dict[str, Any] = dataclasses.field(hash=False)
    loss_vocab_tiles: int = 1

    @classmethod
    def choose(cls, config: Config, mesh: Mesh) -> "Execution":
        asked, device = config.execution, mesh.devices.flat[0]
        on_cpu = device.platform == "cpu"
        dtype = jnp.dtype(asked.dtype.replace("auto", "float32" if on_cpu else "bfloat16"))
        remat_policy: str = asked.remat_policy
        if remat_policy == "auto":
            remat_policy = _cheapest_remat_that_fits(config, mesh, dtype.itemsize)
        scan_layers = (
            _should_scan(config, mesh) if asked.scan_layers == "auto" else asked.scan_layers
        )
        is_lone_cpu = on_cpu and mesh.size == 1
        options = _LONE_CPU_OPTIONS if is_lone_cpu else {}
        users_flags = flag_names("XLA_FLAGS")
        return cls(
            platform=device.platform,
            dtype=dtype,
            attention=choose_kernel(config, device, dtype),
            remat_policy=remat_policy,
            scan_layers=scan_layers,
            # Each chunk adds to the head's whole gradient, so small chunks waste memory traffic.
            loss_chunk_tokens=512 if on_cpu else 4096,
            # Tiles of 4,096 fit a CPU's cache, but each adds to the time that compiling takes.
            loss_vocab_tiles=min(-(-config.model.vocab_size // 4096), 32) if is_lone_cpu else 1,
            compiler_options={k: v for k, v in options.items() if k not in users_flags},
        )

    def with_remat(self, layer: Any) -> Any:
        if self.remat_policy == "none":
            return layer
        policy = jax.checkpoint_policies.save_only_these_names(
            *SAVED_ACTIVATIONS[self.remat_policy]
        )
        return jax.checkpoint(layer, policy=policy, prevent_cse=not self.scan_layers)


def _should_scan(config: Config, mesh: Mesh) -> bool:
    # Unrolled, the compiler is free to gather every layer's parameters at once.
    if math.prod(mesh.shape[axis] for axis in RULES["embed"]) > 1:
        return True
    most_unrolled = {"cpu": 8, "gpu": 32}.get(mesh.devices.flat[0].platform, 0)
    return config.model.num_layers > most_unrolled


def _cheapest_remat_that_fits(config: Config, mesh: Mesh, bytes_per_number: int) -> str:
    model, asked = config.model, config.execution
    rows = asked.per_device_batch_size
    if asked.global_batch_size:
        rows = asked.global_batch_size / asked.gradient_accumulation_steps / mesh.size
    budget = _ACTIVATION_BYTES.get(mesh.devices.flat[0].platform, 0) / bytes_per_number
    numbers_per_token = budget / (rows * asked.max_target_length * model.num_layers)

    residual = model.emb_dim * mesh.shape["tensor"]
    qkv = (model.num_query_heads + 2 * model.num_kv_heads) * model.head_dim
    mlp = len(model.mlp_activations) * model.mlp_dim * model.num_experts_per_tok
    kept = {
        "none": 6 * residual + 2 * qkv + 2 * mlp,
        "minimal_with_context": 4 * residual + qkv + mlp,
        "save_dot_with_context_except_mlp": 3 * residual + qkv,
    }
    return next((policy for policy, size in kept.items() if size <= numbers_per_token), "full")
