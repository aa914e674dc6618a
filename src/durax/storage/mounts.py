"""Where a mounted bucket differs from a disk."""

import functools
import os
from pathlib import Path

_MOUNT_TABLE = Path("/proc/self/mountinfo")


def store_open_file(descriptor: int) -> None:
    """Make what was written so far outlast this host, and show it to the others."""
    os.fsync(descriptor)
    os.close(os.dup(descriptor))  # gcsfuse 3 makes a new file's object only at a close


def lasting_inode(status: os.stat_result) -> int:
    """0 on a FUSE mount, which numbers the files anew on each host and at each mounting."""
    return 0 if _is_fuse(status.st_dev) else status.st_ino


@functools.cache
def _is_fuse(device: int) -> bool:
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    lines = _MOUNT_TABLE.read_bytes().splitlines() if _MOUNT_TABLE.exists() else []
    return any(line.split()[2] == number and b" - fuse" in line for line in lines)
