"""The identity of a file's content. A large file's is remembered while the file is untouched."""

import base64
import contextlib
import dataclasses
import hashlib
import json
import os
import time
from typing import Any

from durax import storage
from durax.data.files import DataFile
from durax.errors import InputError, RetryableError
from durax.storage.mounts import lasting_inode

REMEMBERED_FROM_BYTES = 1 << 22
# A second write within the file system's tick would leave the same times.
_SETTLED_SECONDS = 2


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def with_digest(file: DataFile, cache_dir: str) -> DataFile:
    if file.digest:
        return file
    pieces = tuple(with_digest(piece, cache_dir) for piece in file.pieces)
    if pieces:
        digest = digest_of([piece.digest for piece in pieces])
    else:
        with storage.retryable(f"read {file.location}"):
            digest = _local_digest(file.location, cache_dir)
    index = file.index and with_digest(file.index, cache_dir)
    return dataclasses.replace(file, digest=digest, index=index, pieces=pieces)


def refuse_if_edited(file: DataFile) -> None:
    """Tokens of new content must not be stored under the old content's digest."""
    for piece in _local_pieces(file):
        status = os.stat(piece.location)
        if (status.st_size, status.st_mtime_ns) != (piece.size, piece.modified_ns):
            raise InputError(f"{piece.location} changed while it was being read. Run this again.")


def has_decayed(file: DataFile) -> bool:
    """Whether a disk has changed the content without changing the file's times."""
    with storage.retryable(f"read {file.location}"):
        return any(_md5(piece.location) != piece.digest for piece in _local_pieces(file))


def _local_pieces(file: DataFile) -> tuple[DataFile, ...]:
    return () if file.block or storage.is_remote(file.location) else file.pieces or (file,)


def _local_digest(location: str, cache_dir: str) -> str:
    status = os.stat(location)
    if status.st_size < REMEMBERED_FROM_BYTES or time.time() - status.st_ctime < _SETTLED_SECONDS:
        return _md5(location)
    inode = lasting_inode(status)
    # `cp -p` and `rsync -t` set the modification time back; nothing can set the change time.
    state = [location, status.st_size, status.st_mtime_ns, status.st_ctime_ns, inode]
    memo = storage.path(cache_dir) / "digests" / digest_of(state)
    # Memos that a copy cut off would give different files one identity. A whole one ends so.
    if memo.exists() and (digest := memo.read_text()).endswith("=="):
        return digest
    digest = _md5(location)
    with contextlib.suppress(RetryableError):  # a cache that someone else filled may be read-only
        storage.write_atomically(memo, digest.encode())
    return digest


def _md5(location: str) -> str:
    # As gs:// reports it, so that a run resumes after its data moved to or from a bucket.
    with open(location, "rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
    return base64.b64encode(digest.digest()).decode()
