"""The Ray head of `surg cluster up`.

One background process is the parent of all of Ray's, so `surg cluster down` stops no other Ray.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
from filelock import FileLock

from surg.errors import UserError
from surg.execution.local import (
    START_TIMEOUT_SECONDS,
    LocalHead,
    free_port,
    kill_process_tree,
    ray_folder,
)
from surg.home import state_folder, surg_home, write_atomically

DEFAULT_DASHBOARD_PORT = 8265


@dataclass(frozen=True)
class RayHead:
    """A started head, as it is recorded in SURG_HOME."""

    pid: int
    started: float  # the creation time, since a later process may reuse the pid
    address: str
    jobs_url: str
    folder: str  # where jobs run
    ray_folder: str  # Ray's logs and sockets

    def process(self) -> psutil.Process | None:
        """Return the head's process, or None if it has ended."""
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            is_same_process = abs(process.create_time() - self.started) < 2
            if is_same_process and process.status() != "zombie":
                return process
        return None

    def shell_exports(self) -> str:
        """Return the `export` lines that a shell needs before `ray job submit`."""
        lines = [f"export RAY_API_SERVER_ADDRESS={self.jobs_url}"]
        our_scripts = Path(sys.executable).parent
        ray_on_path = shutil.which("ray")
        if ray_on_path is None or Path(ray_on_path).parent != our_scripts:
            lines.append(f'export PATH={shlex.quote(str(our_scripts))}:"$PATH"')
        return "\n".join(lines)


def _state_file() -> Path:
    return state_folder("cluster") / "head.json"


def _log_file() -> Path:
    return state_folder("cluster") / "head.log"


def _recorded_head() -> RayHead | None:
    """Return the head in the state file, if it still runs."""
    if not _state_file().exists():
        return None
    head = RayHead(**json.loads(_state_file().read_text()))
    return head if head.process() else None


def running_head() -> RayHead | None:
    """Return the head that was started for this home, if it still runs.

    A copied or moved home also records a head, but its workers write to the earlier location.
    """
    head = _recorded_head()
    return head if head and Path(head.ray_folder).name == Path(ray_folder()).name else None


def _head_from_before_a_move() -> RayHead | None:
    """Return the recorded head if its open log is in this home, which is never true of a copy."""
    head = _recorded_head()
    with suppress(psutil.Error):
        process = head.process() if head else None
        if process and str(_log_file()) in [file.path for file in process.open_files()]:
            return head
    return None


def start_head() -> RayHead:
    """Start a head in the background, unless one is running, and return it."""
    log = _log_file()
    with FileLock(log.with_suffix(".lock")):
        if head := running_head():
            return head
        # A sweep script's shebang looks for `python`, which must be the one that has surg.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        environment = os.environ | {"PATH": path, "SURG_HOME": str(surg_home())}
        environment.pop("RAY_ADDRESS", None)
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            if head := running_head():
                return head
            time.sleep(0.1)
        process.terminate()
    raise UserError(f"Ray did not start. Its log is {log}.")


def stop_head() -> bool:
    """Stop the head and all of its processes, and return whether one was running."""
    head = running_head() or _head_from_before_a_move()
    parent = head.process() if head else None
    if head is None or parent is None:
        return False
    kill_process_tree(parent.pid)
    _state_file().unlink()
    return True


def _run_head() -> None:
    """Start Ray, record it in the state file, and wait for its end."""
    port = free_port(DEFAULT_DASHBOARD_PORT)
    # A job joins the head that is named in its folder, so a sweep's own head has another one.
    options = ["--include-dashboard=true", f"--dashboard-port={port}", f"--temp-dir={ray_folder()}"]
    ray_process = LocalHead(*options)
    ray_process.wait_until_started()
    head = RayHead(
        pid=os.getpid(),
        started=psutil.Process().create_time(),
        address=ray_process.address,
        jobs_url=f"http://127.0.0.1:{port}",
        folder=str(Path.cwd()),
        ray_folder=ray_folder(),
    )
    write_atomically(_state_file(), json.dumps(asdict(head)))
    psutil.Process(ray_process.pid).wait()


if __name__ == "__main__":
    _run_head()
