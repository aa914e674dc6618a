"""What has to be settled in a process before JAX starts its devices."""

import jax

from durax.config import Config
from durax.config.config import absolute
from durax.parallel import accelerators, distributed


def start_runtime(config: Config) -> None:
    """Set compiler flags, join the job and turn on the compile cache. Calling it again is safe."""
    accelerators.apply_compiler_flags(config)
    distributed.initialize(config.run)
    if config.run.jax_cache_dir:
        jax.config.update("jax_compilation_cache_dir", absolute(config.run.jax_cache_dir))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
