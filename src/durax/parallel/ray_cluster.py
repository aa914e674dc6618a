"""Joining a Ray cluster, or starting one that stays within this machine."""

import contextlib
import logging
import os
import re
import secrets
import socket
from collections.abc import Iterator
from unittest import mock

from durax.errors import InputError


def is_local(address: str) -> bool:
    return address in ("", "local")


@contextlib.contextmanager
def joined(address: str) -> Iterator[None]:
    _refuse_dead_address(address)
    with within_this_machine() if is_local(address) else contextlib.nullcontext():
        import ray

        try:
            ray.init(address or "local", logging_level=logging.WARNING, ignore_reinit_error=True)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(f"ray_address={address}: {error}") from None
        try:
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def within_this_machine() -> Iterator[None]:
    """A cluster that starts in here listens on loopback only, and contacts nothing else."""
    settings = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
        "RAY_AUTH_MODE": "token",  # or this machine's other users could run code on it
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    with (
        mock.patch.dict(os.environ, settings),
        # The first of those, for a Ray that was imported earlier.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even a dashboard that is turned off asks the cloud metadata hosts where it runs.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def _refuse_dead_address(address: str) -> None:
    # Ray itself would keep trying for many minutes.
    if found := re.fullmatch(r"(?:ray://)?\[?([^/]+?)\]?:(\d+)", address):
        try:
            socket.create_connection((found[1], int(found[2])), timeout=30).close()
        except (OSError, OverflowError) as error:
            raise InputError(f"ray_address={address}: nothing answers there ({error}).") from None
