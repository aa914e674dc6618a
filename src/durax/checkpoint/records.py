"""The small JSON files in a run's folder. Each is replaced as a whole, and carries a version."""

import json
from typing import Any

from durax import storage
from durax.errors import DamageError, InputError

FORMAT_VERSION = 1


def read_record(location: str, *fields: str, **newer_fields: Any) -> dict[str, Any] | None:
    """These fields of the record, or None if there is no such file. Newer ones have a default."""
    content = storage.read_or_none(location)
    if content is None:
        return None
    try:
        record = json.loads(content)
        if (version := record["format_version"]) <= FORMAT_VERSION:
            return {field: (newer_fields | record)[field] for field in (*fields, *newer_fields)}
    except (ValueError, KeyError, TypeError):
        raise DamageError(f"{location} is damaged. Put a good copy there.") from None
    raise InputError(
        f"{location} has format version {version}, and this Durax reads up to {FORMAT_VERSION}. "
        "Upgrade Durax."
    )


def write_record(location: str, **fields: Any) -> None:
    content = json.dumps({"format_version": FORMAT_VERSION, **fields}) + "\n"
    storage.write_atomically(location, content.encode())
