"""What has to be settled in a process before JAX starts its devices."""

import jax

from durax import storage
from durax.config import Config
from durax.config.config import absolute
from durax.parallel import accelerators, distributed, jax_internals

_SECONDS_TO_RETRY_THE_CACHE = 5.0


def start_runtime(config: Config) -> None:
    """Set compiler flags, join the job and turn on the compile cache. Calling it again is safe."""
    accelerators.apply_compiler_flags(config)
    distributed.initialize(config.run)
    if config.run.jax_cache_dir:
        _cache_programs(absolute(config.run.jax_cache_dir))


def _cache_programs(folder: str) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if not storage.local_path(folder):
        jax_internals.cache_programs_in(_ProgramsInBucket(folder))
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # these need a disk
    if jax.default_backend() == "cpu" and jax.process_index() > 0:
        jax_internals.cache_programs_of_every_process()


class _ProgramsInBucket:
    """JAX's own cache needs further libraries for a bucket. It makes any error here a warning."""

    def __init__(self, folder: str) -> None:
        self._path = folder

    def get(self, key: str) -> bytes | None:
        with storage.retry_limit(_SECONDS_TO_RETRY_THE_CACHE):
            return storage.read_or_none(f"{self._path}/{key}-cache")

    def put(self, key: str, content: bytes) -> None:
        with storage.retry_limit(_SECONDS_TO_RETRY_THE_CACHE):
            storage.write_atomically(f"{self._path}/{key}-cache", content)
