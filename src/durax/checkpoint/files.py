"""Earlier names of what `durax.storage` now offers."""

from types import SimpleNamespace

from durax import storage

names_in, retrying = storage.names, storage.retry


def files_at(location: str) -> SimpleNamespace:
    return SimpleNamespace(
        names=storage.names, sizes=storage.sizes, read=storage.read_or_none, remove=storage.remove
    )
