"""Takes and tests file locks, to find out whether they work across machines.

On Lustre with `localflock`, NFS with `nolock` and most FUSE mounts, only the processes that use the
same mount see a lock. FileLock cannot test for that: two of its tests would block each other.
"""

import fcntl
import hashlib
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
MOUNT_TABLE = Path("/proc/self/mountinfo")
LOCAL_FILE_SYSTEMS = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
HOW_TO_SHARE_SAFELY = (
    "Set SURG_STORAGE to a folder or bucket that all share, and give each machine its own "
    "SURG_HOME. Or mount it with locks (Lustre: `flock`; NFS: no `nolock` or `local_lock`)."
)


def create_locked(path: Path) -> BinaryIO:
    """Create an empty file, which stays locked until it is closed or this process ends."""
    file = path.open("xb")
    with suppress(OSError):  # the mount has no locks at all, as `is_locked` will then find
        fcntl.flock(file, fcntl.LOCK_EX)
    return file


def is_locked(path: Path) -> bool:
    """Return whether this machine sees a lock on the file."""
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError | PermissionError)
    return False


def mount_id(folder: Path) -> str:
    """Identify this machine's mount of a folder. Locks always work within one mount."""
    boot_id = BOOT_ID.read_text() if BOOT_ID.exists() else ""  # host names need not be unique
    identity = f"{socket.gethostname()} {boot_id} {folder.stat().st_dev}"
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def may_be_shared(folder: Path) -> bool:
    """Return whether Linux lists the folder's file system, as another kind than a local disk."""
    if not MOUNT_TABLE.exists():
        return False
    device = folder.stat().st_dev
    device_number = f"{os.major(device)}:{os.minor(device)}"
    for line in MOUNT_TABLE.read_text(errors="replace").split("\n"):
        mount, _, file_system = line.partition(" - ")
        if mount.split(" ")[2:3] == [device_number]:
            return file_system.split(" ")[0] not in LOCAL_FILE_SYSTEMS
    return False
