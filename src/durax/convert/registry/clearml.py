"""ClearML's model repository, through the SDK's API client and its storage manager.

OutputModel isn't used: it needs a Task, deletes the files that it uploads unless told otherwise,
and lists a model before its files have arrived.
"""

import functools
import io
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from durax import extras, storage
from durax.config import Config
from durax.convert.registry.interface import (
    VERSION_KEY,
    CheckpointSummary,
    Registry,
    Tags,
    parse_tags,
)
from durax.errors import InputError
from durax.redaction import without_passwords

PROJECT = "durax"
PAGE_SIZE = 500
_PIECE_BYTES = 8 * 2**20


class ClearML(Registry):
    scheme = "clearml://"

    def __init__(self, uri: str, config: Config) -> None:
        super().__init__(uri, config)
        for module in ("clearml", "zipstream"):
            extras.require(module, "clearml", "ClearML's registry")
        self._project_name = config.model_registry.registry_project
        if uri and not uri.startswith(("http://", "https://")):
            raise config.error("give the API server, such as https://HOST:8008", "registry_uri")

    def versions(self) -> list[Tags]:
        versions: list[Tags] = []
        for page in itertools.count():
            models = self._client.models.get_all(
                name=f"^{re.escape(self.model_name)}$",
                only_fields=["id", "tags"],
                order_by=["created"],
                page=page,
                page_size=PAGE_SIZE,
            )
            versions += [parse_tags(model.tags or []) for model in models]
            if len(models) < PAGE_SIZE:
                break
        return versions

    def store(self, folder: str, summary: CheckpointSummary) -> str:
        from clearml.storage.helper import StorageHelper

        server = self._client.session.get_files_server_host()
        url = f"{server}/{PROJECT}/{summary.fingerprint}/checkpoint.zip"
        files = StorageHelper.get(url)
        try:
            files.upload_from_stream(ZippedFolder(folder, summary.file_bytes), url)
        except ValueError as refusal:  # which is how the SDK reports the server's answer
            raise ConnectionError(refusal) from None
        if not files.exists_file(url):  # for a bucket, the SDK only logs a failure
            raise ConnectionError(f"the upload to {url} failed")
        return url

    def register(self, handle: str, summary: CheckpointSummary, tags: Tags) -> str:
        words = [f"{key}={value}" if value else key for key, value in tags.items()]
        task = self._current_task()
        model = self._client.models.create(
            uri=handle,
            name=self.model_name,
            project=task.project if task and not self._project_name else self._project(),
            task=task and task.id,
            framework="JAX",
            design={"design": yaml.safe_dump(dict(summary.config), sort_keys=False)},
            labels={},
            comment=json.dumps({"step": summary.step, **summary.metrics}, indent=1),
            tags=[re.sub(rf"^{VERSION_KEY}=(?=v\d+\.\d+$)", "", word) for word in words],
            system_tags=["package"],  # makes the SDK's Model.get_local_copy unpack it
        )
        if task:  # this lists it among the task's artifacts
            self._client.tasks.add_or_update_model(
                task=task.id,
                name=f"{self.model_name}, step {summary.step}",
                model=model.id,
                type="output",
                iteration=summary.step,
            )
        return f"{self.scheme}{model.id}"

    def download(self, address: str) -> str:
        from clearml import StorageManager

        if not (model_id := address.removeprefix(self.scheme).strip("/")):
            raise InputError(f"{address} should have the form clearml://MODEL_ID.")
        models = self._client.models.get_all(id=[model_id], only_fields=["id", "uri"])
        if not models:
            host = without_passwords(self._client.session.host)
            raise InputError(f"{address} is not in the registry at {host}.")
        folder = StorageManager.get_local_copy(models[0].uri, extract_archive=True)
        if not folder:
            raise ConnectionError(f"there is no answer from {models[0].uri}")
        return str(folder)

    @functools.cached_property
    def _client(self) -> Any:
        if self.uri:
            # The storage manager signs in by itself, and takes the server from here alone.
            os.environ["CLEARML_API_HOST"] = self.uri
        from clearml.backend_api.session.client import APIClient, StrictSession
        from clearml.backend_api.session.defs import MissingConfigError

        try:
            # By default, the SDK takes eight hours to say that a server is down.
            return APIClient(StrictSession(http_retries_config={"total": 2}))
        except MissingConfigError:
            raise InputError(
                "ClearML has no credentials. Run `clearml-init`, or set CLEARML_API_ACCESS_KEY and "
                "CLEARML_API_SECRET_KEY."
            ) from None

    def _project(self) -> str:
        projects, name = self._client.projects, self._project_name or PROJECT
        found = projects.get_all(name=f"^{re.escape(name)}$", only_fields=["id"])
        return str((found[0] if found else projects.create(name, "Uploads from Durax")).id)

    def _current_task(self) -> Any:
        """The one that the program began with `Task.init`, or that an agent is running."""
        from clearml import Task

        begun: Any = Task.current_task()
        if not (task_id := begun.id if begun else os.environ.get("CLEARML_TASK_ID")):
            return None
        found = self._client.tasks.get_all(id=[task_id], only_fields=["id", "project"])
        return found[0] if found else None


class ZippedFolder(io.RawIOBase):
    """A zip archive that is made as it is read, once, and so needs no room on a disk."""

    def __init__(self, folder: str, sizes: Mapping[str, int]) -> None:
        from zipstream import ZipStream

        archive = ZipStream(sized=True)
        for name, size in sizes.items():
            archive.add(_pieces(f"{folder}/{name}"), name, size=size)
        self._length, self._pieces = len(archive), iter(archive)
        self._waiting = bytearray()
        self._position = self._bytes_given = 0

    def __len__(self) -> int:
        return self._length

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """The SDK seeks to learn the length."""
        self._position = offset + (0, self._position, self._length)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position != self._bytes_given:
            raise io.UnsupportedOperation("this archive can be read only once, in order")
        while len(self._waiting) < len(buffer) and (piece := next(self._pieces, None)) is not None:
            self._waiting += piece
        count = min(len(buffer), len(self._waiting))
        buffer[:count] = self._waiting[:count]
        del self._waiting[:count]
        self._position = self._bytes_given = self._position + count
        return count


def _pieces(path: str) -> Iterator[bytes]:
    with storage.open_file(path) as file:
        while piece := file.read(_PIECE_BYTES):
            yield piece
