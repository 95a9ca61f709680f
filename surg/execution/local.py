"""Starts Ray on loopback, with no telemetry and no requests to cloud metadata addresses."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import psutil

from surg.cores import allowed_cores
from surg.digests import json_digest
from surg.errors import UserError
from surg.home import surg_home, unclaimed_folder
from surg.quiet import REAL_HOME

# Only for a head that we start: these would break training across nodes.
LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
LOCAL_HEAD = LOOPBACK_ONLY | {
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # by default, any other program on a laptop starves the training
    # By default it is the number of cores, and Ray warns of four times as many processes.
    "RAY_worker_maximum_startup_concurrency": "16",
}
LOCAL_LABEL = "surg/local"  # marks a head that no other node can join
NO_DASHBOARD = "--include-dashboard=false"
OBJECT_STORE_BYTES = 100 * 2**20  # only small messages pass through Ray
START_TIMEOUT_SECONDS = 120
KILL_TIMEOUT_SECONDS = 15
# Runs a command, and kills it when its standard input closes, as it does when its parent dies.
END_WITH_PARENT = ["sh", "-c", 'exec 3<&0; (read line <&3; kill -9 $$) & exec "$@"', "sh"]


def ray_program() -> str:
    """Return the `ray` command of this Python, which need not be on the PATH."""
    return shutil.which("ray", path=sysconfig.get_path("scripts")) or "ray"


def quiet_environment(*options: str) -> dict[str, str]:
    """Return the environment in which `ray start OPTIONS` queries no cloud metadata address.

    A head queries them even with usage reports off, unless its HOME holds a cluster launcher's
    config. So Ray gets a HOME of ours. Each of its workers and jobs imports surg first, which
    restores the user's, with its model caches and credentials.
    """
    home = unclaimed_folder("ray-home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {
        "HOME": str(home),
        REAL_HOME: str(Path.home()),
        "RAY_preload_python_modules": "surg.execution.preload",
        "PYTHONUSERBASE": sysconfig.get_config_var("userbase"),
    }
    environment.setdefault("XDG_CONFIG_HOME", str(Path.home() / ".config"))  # for a job's pip
    if NO_DASHBOARD in options:
        # At its end, each trainer would spend twelve seconds on looking for the dashboard.
        environment["RAY_API_SERVER_ADDRESS"] = "http://127.0.0.1:0"
    if not _has_token_variable() and _default_token_file().exists():
        environment["RAY_AUTH_TOKEN_PATH"] = str(_default_token_file())
    return environment


def create_token_if_missing() -> None:
    """Give the user a token for Ray, in the file where `ray` commands look for one."""
    if not _has_token_variable() and not _default_token_file().exists():
        generate = [ray_program(), "get-auth-token", "--generate"]
        subprocess.run(generate, capture_output=True, check=True)


def _has_token_variable() -> bool:
    return "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ


def _default_token_file() -> Path:
    return Path.home() / ".ray" / "auth_token"


def free_port(preferred: int) -> int:
    """Return the preferred port if it is free on loopback, and otherwise any free port."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", preferred))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def ray_folder(purpose: str = "") -> str:
    """Return a folder for the logs and sockets of this home's Ray. Sockets need a short path.

    `ray.init()` joins the head that last used its folder, so ours stay out of the default one.
    """
    name = f"ray-{json_digest(str(surg_home()))[:8]}{purpose}"
    return f"{os.environ.get('RAY_TMPDIR', '/tmp')}/{name}"


class LocalHead:
    """A head on loopback, with token authentication, that ends when this process does.

    It starts in the background. `options` go to `ray start`, and override those given here.
    """

    def __init__(
        self, *options: str, port: int = 0, variables: dict[str, str] | None = None
    ) -> None:
        os.environ.update(LOCAL_HEAD)
        create_token_if_missing()
        port = port or free_port(0)
        self.address = f"127.0.0.1:{port}"
        defaults = [
            f"--port={port}",
            "--node-ip-address=127.0.0.1",
            f"--labels={LOCAL_LABEL}=true",
            f"--num-cpus={allowed_cores()}",
            f"--object-store-memory={OBJECT_STORE_BYTES}",
            f"--temp-dir={ray_folder('-s')}",
            # By default, every Ray on a machine wants the same ports for these.
            "--dashboard-agent-listen-port=0",
            f"--ray-client-server-port={free_port(0)}",
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
        environment = quiet_environment(*options) | {"PYTHONUNBUFFERED": "1"} | (variables or {})
        environment.pop("RAY_ADDRESS", None)
        self._output = NamedTemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [*END_WITH_PARENT, ray_program(), "start", "--head", "--block", *defaults, *options],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            start_new_session=True,  # Ctrl-C must reach only the driver, which ends in order
        )
        self.pid = self._process.pid

    def wait_until_started(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while "Ray runtime started" not in (output := Path(self._output.name).read_text()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise UserError(f"Ray did not start:\n{output[-2000:]}")
            time.sleep(0.02)

    def close(self) -> None:
        kill_process_tree(self.pid)
        self._process.communicate()
        self._output.close()


def kill_process_tree(pid: int) -> None:
    """Kill a process and its descendants, and wait for them to end."""
    processes = []
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        processes = [parent, *parent.children(recursive=True)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + KILL_TIMEOUT_SECONDS
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
