"""Everything that Durax takes from JAX's private modules. Check this file when JAX is upgraded.

Each import is made where it is used, so that importing this file doesn't load JAX.
"""

import contextlib
import functools
from typing import Any


def backends_are_initialized() -> bool:
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def is_cloud_tpu_vm() -> bool:
    from jax._src import cloud_tpu_init

    return cloud_tpu_init.running_in_cloud_tpu_vm


def job_state() -> Any:
    """Has `process_id`, `num_processes`, and the coordination service's `client` (None alone)."""
    from jax._src.distributed import global_state

    return global_state


def cudnn_attention(arrays: Any, sequences: Any, window: int, saved: Any = None) -> Any:
    """cuDNN's causal attention on `[batch, length, heads, width]` queries, keys and values.

    It gives the output and the softmax's statistics. With `saved` as (statistics, output, the
    output's gradient), it gives the three gradients. `sequences` is None for whole rows, or else
    the queries' lengths, the keys' lengths, the queries' offsets and the keys' offsets.
    """
    import inspect

    import jax.numpy as jnp
    from jax._src.cudnn import fused_attention_stablehlo as fused

    # The primitives, since the function over them gets grouped keys' offsets wrong in jax 0.10.
    unused = jnp.zeros(0, arrays[0].dtype)  # for the bias and the page tables
    operands = *arrays, unused, *(sequences or [unused] * 4), unused, unused
    settings = {
        "scale": 1.0,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),
        "mask_type": fused.MaskType.PADDING_CAUSAL if sequences else fused.MaskType.CAUSAL,
        "layout": fused.AttentionLayout.BTNH.value,
        "sliding_window_length": window or None,
    }
    if "score_mod" in inspect.signature(fused.dot_product_attention).parameters:  # jax 0.12
        settings |= {"score_mod_name": None, "score_mod_jaxpr": None}
    if saved is None:
        return fused._dot_product_attention_fwd_p.bind(*operands, **settings, is_training=True)
    return fused._dot_product_attention_bwd_p.bind(*operands, *saved, **settings)


def cache_programs_in(cache: Any) -> None:
    """Keep compiled programs in an object with `get(key)` and `put(key, content)`."""
    from jax._src import compilation_cache

    vars(compilation_cache)["get_file_cache"] = lambda path: (cache, path)


def cache_programs_of_every_process() -> None:
    """JAX stores only process 0's, though on CPUs each process looks for a key of its own."""
    from jax._src import compilation_cache, compiler

    def write(key: str, seconds: float, name: str, backend: Any, program: Any, *more: Any) -> None:
        if not any(more):  # jax 0.10 can't store a program with host callbacks
            with contextlib.suppress(Exception):  # as in JAX, where it only costs a compilation
                compilation_cache.put_executable_and_time(key, name, program, backend, int(seconds))

    vars(compiler)["_cache_write"] = write


def bind_cpu_collectives(address: str) -> None:
    """Gloo would listen on whatever the host's name resolves to."""
    from jax._src.lib import _jax

    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname=address
    )
