"""durax.json: what a checkpoint is, and the checksum of everything in it."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from durax import storage
from durax.background import parallel_map
from durax.errors import DamageError, InputError

FORMAT_VERSION = 1
MANIFEST = "durax.json"
VALUES = "values"  # the folders of array data, which the arrays' own checksums cover


@dataclasses.dataclass(frozen=True)
class CheckpointInfo:
    """A checkpoint that is durable."""

    step: int
    reasons: tuple[str, ...]
    metrics: Mapping[str, float]
    bytes: int
    time: float
    path: str


@dataclasses.dataclass(frozen=True)
class Manifest:
    step: int
    reasons: list[str]
    metrics: dict[str, float]
    time: float
    backup_timer_start: float
    config: dict[str, Any]
    progress: dict[str, Any]
    arrays: dict[str, dict[str, Any]]  # by name: shape, dtype, checksum
    files: dict[str, dict[str, Any]]  # by relative path: bytes, and sha256 unless array data

    def info(self, path: str) -> CheckpointInfo:
        size = sum(file["bytes"] for file in self.files.values())
        return CheckpointInfo(self.step, tuple(self.reasons), self.metrics, size, self.time, path)

    def encode(self) -> bytes:
        body = {"format_version": FORMAT_VERSION, **vars(self)}
        checksum = hashlib.sha256(json.dumps(body).encode()).hexdigest()
        return json.dumps(body | {"sha256": checksum}).encode()

    @classmethod
    def decode(cls, content: bytes, location: str) -> "Manifest":
        fields: Any = None
        try:
            fields = json.loads(content)
            manifest = cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls)})
            intact = manifest.encode()
        except (ValueError, KeyError, TypeError):
            intact = None
        if intact == content:
            return manifest
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            # If all else fits this version's checksum, the number itself is what was damaged.
            stated, ours = (b'{"format_version": %d,' % v for v in (version, FORMAT_VERSION))
            if content.replace(stated, ours, 1) != intact:
                raise InputError(
                    f"{location} has checkpoint format {version}, and this Durax reads up to "
                    f"{FORMAT_VERSION}. Upgrade Durax."
                )
        raise DamageError(f"{MANIFEST} doesn't match its checksum")


def read_manifest(folder: str) -> Manifest:
    content = storage.read_or_none(f"{folder}/{MANIFEST}")
    if content is not None:
        return Manifest.decode(content, folder)
    # MaxText names its run folders as we do. Its checkpoints must not be set aside as damaged.
    if {"items", "_CHECKPOINT_METADATA"}.intersection(storage.names(folder)):
        raise InputError(
            f"{folder} is another program's checkpoint. If it is MaxText's, use another run_name, "
            "and name it in load_parameters_path or load_full_state_path."
        )
    raise DamageError(f"{MANIFEST} is missing")


def write_manifest(folder: str, manifest: Manifest) -> None:
    storage.write_atomically(f"{folder}/{MANIFEST}", manifest.encode())


def take_inventory(folder: str) -> dict[str, dict[str, Any]]:
    """Each file's size, and its hash unless it holds array data."""
    sizes = storage.sizes(folder)

    def entry(name: str) -> dict[str, Any]:
        if name.split("/")[-2:-1] == [VALUES]:
            return {"bytes": sizes[name]}
        content = storage.read_or_none(f"{folder}/{name}") or b""
        return {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}

    names = sorted(sizes.keys() - {MANIFEST})
    return dict(zip(names, parallel_map(entry, names), strict=True))


def check_files(folder: str, manifest: Manifest) -> None:
    """Raise DamageError unless each file is as it was written. Other files may lie beside them."""
    found = take_inventory(folder)
    for name, written in manifest.files.items():
        if name not in found:
            raise DamageError(f"{name} is missing")
        if found[name]["bytes"] != written["bytes"]:
            raise DamageError(f"{name} has {found[name]['bytes']} bytes of {written['bytes']}")
        if found[name] != written:
            raise DamageError(f"{name} doesn't match its checksum")
