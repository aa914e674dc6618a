"""Which checkpoints a registry gets, and under which tags."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from durax import storage
from durax.checkpoint import CheckpointInfo
from durax.checkpoint.integrity import check_files, read_manifest
from durax.checkpoint.manifest import MANIFEST
from durax.config import Config
from durax.convert.registry.interface import (
    VERSION_KEY,
    Description,
    Registry,
    Tags,
    next_version_tag,
    parse_tags,
)


class Published(NamedTuple):
    address: str
    version_tag: str | None


class Publisher:
    def __init__(self, registry: Registry, config: Config) -> None:
        self._registry = registry
        self._settings = config.model_registry
        self._only_best = self._settings.registry_upload_mode == "only-best"
        self._metric = config.evaluation.monitor_metric
        self._sign = 1 if config.evaluation.monitor_mode == "min" else -1
        self._versions: list[Tags] = []

    def choose(self, checkpoints: Sequence[CheckpointInfo]) -> list[CheckpointInfo]:
        """Those worth asking the registry about."""
        if not self._only_best:
            return list(checkpoints)
        scored = [each for each in checkpoints if math.isfinite(self._rank(each.metrics))]
        return sorted(scored, key=lambda each: self._rank(each.metrics))[:1]

    def publish(self, path: str, run_id: str) -> Published | None:
        """None if the registry has this one or, with only-best, as good a one of the run."""
        manifest = read_manifest(path)
        identity = json.dumps([manifest.step, manifest.arrays], sort_keys=True)
        fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:32]
        sizes = {name: file["bytes"] for name, file in manifest.files.items()}
        sizes[MANIFEST] = storage.path(f"{path}/{MANIFEST}").stat().length
        description = Description(
            manifest.step, fingerprint, manifest.metrics, manifest.config, sizes
        )
        if self._is_covered(description, run_id):
            return None
        # Asked anew, since an attempt whose reply was lost may have made a version all the same.
        self._versions = self._registry.versions()
        if self._is_covered(description, run_id):
            return None
        check_files(path, manifest)
        handle = self._registry.store(path, description)
        tags = parse_tags(self._settings.registry_tags) | self._own_tags(description, run_id)
        version_tag = None
        if self._settings.registry_tag_versioning:
            # As late as can be: another run may have taken a number during the copy.
            tags[VERSION_KEY] = version_tag = next_version_tag(self._registry.versions())
        return Published(self._registry.register(handle, description, tags), version_tag)

    def _own_tags(self, description: Description, run_id: str) -> dict[str, str]:
        tags = {
            "durax.step": str(description.step),
            "durax.checkpoint": description.fingerprint,
            "durax.run": run_id,
        }
        if (score := description.metrics.get(self._metric)) is not None:
            tags |= {"durax.metric": self._metric, "durax.score": repr(score)}
        return tags

    def _is_covered(self, description: Description, run_id: str) -> bool:
        if any(tags.get("durax.checkpoint") == description.fingerprint for tags in self._versions):
            return True
        return self._only_best and any(
            self._sign * float(tags["durax.score"]) <= self._rank(description.metrics)
            for tags in self._versions
            if tags.get("durax.run") == run_id and tags.get("durax.metric") == self._metric
        )

    def _rank(self, metrics: Mapping[str, float]) -> float:
        """Lower is better."""
        return self._sign * metrics[self._metric] if self._metric in metrics else math.inf
