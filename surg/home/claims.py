"""Keeps a second machine out of a SURG_HOME whose file locks do not work across machines.

The stage cache, the datasets, the studies and MLflow's SQLite store all rely on those locks. So on
a network mount each process leaves a claim: a file that it keeps locked, and touches every second.
A claim that looks unlocked, and is still being touched, shows that locks do not work.
"""

import atexit
import os
import socket
import sys
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from surg.errors import UserError
from surg.home.file_locks import (
    HOW_TO_SHARE_SAFELY,
    create_locked,
    is_locked,
    may_be_shared,
    mount_id,
)

FOLDER = "claims"
TOUCH_SECONDS = 1.0
EXPIRY_SECONDS = 20.0
POLL_SECONDS = 0.1

_usable_homes: set[Path] = set()
_claiming = threading.Lock()


def claim_home(home: Path) -> None:
    """Claim a home until this process ends. Later calls do nothing.

    Raises:
        UserError: Another machine is using the home, and this one does not see its locks.
    """
    if home in _usable_homes:
        return
    with _claiming:
        if home not in _usable_homes and may_be_shared(home):
            _claim(home)
        _usable_homes.add(home)


def rely_on_drivers_claim(home: Path) -> None:
    """Let a worker use the home without a claim, since it sees the locks of its driver.

    Ray ends workers with SIGKILL, so the next command would wait for their claims to expire.
    """
    _usable_homes.add(home)


def _claim(home: Path) -> None:
    own_mount = mount_id(home)
    name = f"{own_mount}.{uuid.uuid4().hex[:8]}.{os.getpid()}.{socket.gethostname()}"
    own_claim = home / FOLDER / name
    with ExitStack() as held:
        try:
            own_claim.parent.mkdir(exist_ok=True)
            held.enter_context(create_locked(own_claim))
        except OSError:  # a read-only home can still be read, and a full one pruned
            return
        held.callback(_try_to_remove, own_claim)
        released = threading.Event()
        held.callback(released.set)
        threading.Thread(target=_touch_until, args=[own_claim, released], daemon=True).start()

        for claim in own_claim.parent.glob("[!.]*.*.*.*"):
            with suppress(FileNotFoundError, PermissionError):  # it has ended, or is private
                age = max(_touched_at(own_claim) - _touched_at(claim), 0)
                if age > EXPIRY_SECONDS:
                    if not is_locked(claim):  # else its process is only suspended
                        _try_to_remove(claim)
                elif not claim.name.startswith(own_mount):
                    _check_locked_or_dead(claim, EXPIRY_SECONDS - age, home)
        atexit.register(_release, held.pop_all())


def _release(held: ExitStack) -> None:
    with suppress(OSError):  # the mount may be gone
        held.close()


def _check_locked_or_dead(claim: Path, seconds_to_expiry: float, home: Path) -> None:
    """Watch another machine's claim, and raise UserError if it is touched while it looks free."""
    _, _, pid, host = claim.name.split(".", 3)
    first_touch = _touched_at(claim)
    started = time.monotonic()
    has_told_user = False
    while (waited := time.monotonic() - started) < seconds_to_expiry:
        was_touched = _touched_at(claim) != first_touch
        if is_locked(claim):
            return
        if was_touched:
            raise UserError(
                f"{home} is in use on {host} (process {pid}), and file locks there do not work "
                f"across machines, so {socket.gethostname()} cannot use it at the same time. "
                f"{HOW_TO_SHARE_SAFELY}"
            )
        if waited > 3 * TOUCH_SECONDS and not has_told_user:
            print(f"Making sure that {host} no longer uses {home}…", file=sys.stderr)
            has_told_user = True
        time.sleep(POLL_SECONDS)
    _try_to_remove(claim)


def _touched_at(claim: Path) -> float:
    with claim.open("rb") as file:  # NFS may answer a plain stat from its cache
        return os.fstat(file.fileno()).st_mtime


def _touch_until(claim: Path, released: threading.Event) -> None:
    while not released.wait(TOUCH_SECONDS):
        with suppress(OSError):  # the next one may get through
            claim.touch()  # also restores a claim that expired while this process was suspended


def _try_to_remove(claim: Path) -> None:
    with suppress(OSError):
        claim.unlink()
