"""Features whose libraries the core install leaves out."""

import importlib.util

from durax.errors import InputError


def require(module: str, extra: str, feature: str) -> None:
    """Say how to install a missing library. One that is there is not imported yet."""
    if importlib.util.find_spec(module) is None:
        commands = f'`./setup.sh EXTRAS={extra}` or `pip install ".[{extra}]"`'
        raise InputError(f"{feature} needs the {extra} extra: run {commands} in a Durax clone.")
