"""What commands show and write: text that is safe in a terminal, and a folder of their own."""

import hashlib
import json
import os
from collections.abc import Mapping

from durax import storage
from durax.config.config import absolute
from durax.errors import InputError


def printable(text: str) -> str:
    """With escapes for whatever could steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class OutputFolder:
    """`--out`. It may hold only what the same command wrote there before, unchanged."""

    def __init__(self, location: str, command: str) -> None:
        self.location, self._command = absolute(location), command
        self._record = f"{self.location}/.durax_{command}.json"
        self._earlier_files()

    def write(self, files: Mapping[str, bytes]) -> None:
        """In this order. Wherever it is killed, the folder holds only files that are on record."""
        storage.make_folder(self.location)
        for name in self._earlier_files():
            storage.remove(f"{self.location}/{name}")
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        record = {"format_version": 1, "files": digests}
        storage.write_atomically(self._record, json.dumps(record, indent=1).encode())
        for name, content in files.items():
            storage.write_atomically(f"{self.location}/{name}", content)

    def _earlier_files(self) -> list[str]:
        advice = "Give a new or an empty folder."
        if storage.stat(self.location):
            raise InputError(f"--out {self.location} is a file. {advice}")
        try:
            recorded = dict(json.loads(storage.read_or_none(self._record) or "")["files"])
        except (ValueError, KeyError, TypeError):
            recorded = {}
        # Without a record, the folder may be far too large to walk.
        found = storage.sizes(self.location) if recorded else storage.names(self.location)
        names = [name for name in found if not storage.DRAFT_NAME.fullmatch(os.path.basename(name))]
        names = [name for name in names if f"{self.location}/{name}" != self._record]
        for name in names:
            content = storage.read(f"{self.location}/{name}") if name in recorded else b""
            if hashlib.sha256(content).hexdigest() != recorded.get(name):
                problem = f"{printable(name)}, which `durax {self._command}` didn't leave like that"
                raise InputError(f"--out {self.location} holds {problem}. {advice}")
        return names
