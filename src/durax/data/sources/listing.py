"""The files that a pattern matches, on a disk or on gs://. It opens none of them."""

import errno
import glob
import os
import re
import stat
from collections.abc import Iterator
from typing import NamedTuple

from durax import storage
from durax.errors import InputError
from durax.storage.mounts import lasting_inode

# What lies beside the data in a download or in a job's output.
_CLUTTER_FILE = re.compile(
    r"\..*|_[^.]*|(readme|license)(\.txt|([-_.].*)?\.md)?|dataset_infos?\.json|features\.json"
    r"|cache-[0-9a-f]{16}.*\.arrow",
    re.IGNORECASE,
)
_CLUTTER_FOLDER = re.compile(
    r"\..*|__\w+__|__MACOSX|_(temporary|temp|tmp|logs|delta_log|(spark_)?metadata|staging)",
    re.IGNORECASE,
)
_PIECE = "-[0-9]*-of-[0-9]*"


class Entry(NamedTuple):
    location: str
    size: int
    # A bucket knows the content's digest. A disk knows when the file changed, and its inode.
    digest: str = ""
    modified_ns: int = 0
    changed_ns: int = 0
    inode: int = 0
    # An .idx that the pattern doesn't match, in a folder whose .bin it does.
    is_beside: bool = False


def list_pattern(pattern: str, outputs: tuple[str, ...] = ()) -> Iterator[Entry]:
    """In any order, and some maybe twice. `outputs` are folders to pass over unless asked for."""
    storage.path(pattern)
    list_matches = _list_remote if storage.is_remote(pattern) else _list_local
    unasked = tuple(folder for folder in outputs if not f"{pattern}/".startswith(folder))
    # Megatron's files go by any of their names, or by their common prefix.
    named = re.sub(r"\.IDX$", ".BIN", re.sub(r"\.idx$", ".bin", pattern))
    prefix = named.removesuffix(".bin")
    spellings = [
        f"{pattern}.bin",
        f"{pattern}.BIN",
        f"{prefix}{_PIECE}.bin",
        f"{prefix}.bin{_PIECE}",
    ]
    folders, has_matched = set(), False
    with storage.retryable(f"list {pattern}"):
        for spelling in [named, *spellings]:
            for entry in list_matches(spelling):
                has_matched = True
                if not entry.location.startswith(unasked):
                    folder, _, name = entry.location.rpartition("/")
                    if ".bin" in name.lower():
                        folders.add(folder)
                    yield entry
            if has_matched:
                break
        for folder in folders:
            for entry in list_matches(f"{folder}/*.[iI][dD][xX]"):
                yield entry._replace(is_beside=True)


def local_entry(location: str) -> Entry:
    try:
        status = os.stat(location)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EACCES, errno.ELOOP):
            raise unreadable(location) from None
        raise
    if not stat.S_ISREG(status.st_mode):
        raise unreadable(location)
    return Entry(
        location, status.st_size, "", status.st_mtime_ns, status.st_ctime_ns, lasting_inode(status)
    )


def unreadable(location: str) -> InputError:
    return InputError(f"{location} is not a file that this user can read.")


def is_clutter(location: str, named: list[str]) -> bool:
    """Only what a wildcard or a folder brought in can be clutter, not what the pattern names."""
    *folders, name = location.split("/")
    if name not in named and _CLUTTER_FILE.fullmatch(name):
        return True
    return any(_CLUTTER_FOLDER.fullmatch(folder) for folder in folders if folder not in named)


def _list_local(pattern: str) -> Iterator[Entry]:
    # The folders that exist are taken literally, even with brackets in their names.
    literal, named = pattern, pattern.split("/")
    while not os.path.lexists(literal):
        literal = os.path.dirname(literal)
    for match in glob.iglob(glob.escape(literal) + pattern[len(literal) :], recursive=True):
        if not os.path.isdir(match):
            if not is_clutter(match, named):
                yield local_entry(match)
        elif not is_clutter(f"{match}/", named):
            for folder, inner, names in os.walk(match.rstrip("/") or "/", followlinks=True):
                inner[:] = [name for name in inner if not is_clutter(f"{name}/", named)]
                for name in names:
                    if not is_clutter(name, named):
                        yield local_entry(f"{folder}/{name}")


def _list_remote(pattern: str) -> Iterator[Entry]:
    from fsspec.utils import glob_translate

    # One listing of the fixed prefix gives every size and checksum.
    bucket, name = storage.open_bucket(pattern)
    matches = re.compile(glob_translate(name) + "|" + glob_translate(f"{name}/**".lstrip("/")))
    named = pattern.split("/")
    try:
        for blob in bucket.list_blobs(prefix=re.split(r"[*?\[]", name)[0], **storage.patiently()):
            location = f"gs://{bucket.name}/{blob.name}"
            wanted = blob.name == name or matches.match(blob.name)
            if wanted and not location.endswith("/") and not is_clutter(location, named):
                # An object that was uploaded in pieces has no MD5.
                yield Entry(location, blob.size, blob.md5_hash or f"{blob.crc32c}-{blob.size}")
    except Exception as error:
        if getattr(error, "code", None) in (400, 401, 403, 404):
            raise InputError(f"can't list {pattern}: {error}") from error
        raise
