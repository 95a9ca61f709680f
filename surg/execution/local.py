"""Starts Ray on loopback, with no telemetry and no requests to cloud metadata addresses."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from surg.home import state_folder

# Only for a head that we start: these would break training across nodes.
LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
# The study and MLflow are the record, so turn off the logs and output of Tune and Train.
LEAN_TUNE_AND_TRAIN = {
    # A thread's call after the shutdown would otherwise start a Ray without these settings.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "RAY_AIR_NEW_OUTPUT": "0",  # it prints on standard output even when told to be silent
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_CONTROLLER_STRUCTURED_LOGGING": "0",
    "RAY_TRAIN_ENABLE_WORKER_STRUCTURED_LOGGING": "0",
}
LOCAL_HEAD = {
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # by default, any other program on a laptop starves the training
}
OBJECT_STORE_BYTES = 100 * 2**20  # only small messages pass through Ray


def start_local_head(**options: Any) -> Any:
    """Start a head that this process owns, on loopback and with token authentication.

    `options` go to `ray.init`, whose result is returned.
    """
    os.environ.update(LOOPBACK_ONLY | LEAN_TUNE_AND_TRAIN | LOCAL_HEAD)
    import ray
    from ray._private import parameter

    # By default every Ray's agent wants the same port, and a head without it accepts no job.
    params_with_free_port = partial(parameter.RayParams, dashboard_agent_listen_port=0)
    with without_cloud_probe(), patch.object(parameter, "RayParams", params_with_free_port):
        return ray.init(
            "local",
            object_store_memory=OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            log_to_driver=False,
            **options,
        )


@contextmanager
def without_cloud_probe() -> Iterator[None]:
    """Keep a head that starts within this block from querying cloud metadata addresses.

    Ray's dashboard process queries them even with usage reports off, unless its HOME holds a
    cluster launcher's config. So that process alone gets such a HOME. Workers and jobs keep the
    user's, with its model caches and credentials.
    """
    from ray._private import services

    home = state_folder("ray-home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {"HOME": str(home)}
    if "RAY_AUTH_TOKEN" not in os.environ and "RAY_AUTH_TOKEN_PATH" not in os.environ:
        environment["RAY_AUTH_TOKEN_PATH"] = str(Path.home() / ".ray" / "auth_token")
    original_start = services.start_ray_process

    def start_process(command: list[str], process_type: str, *args: Any, **kwargs: Any) -> Any:
        if process_type == "dashboard":
            kwargs["env_updates"] = (kwargs.get("env_updates") or {}) | environment
        return original_start(command, process_type, *args, **kwargs)

    with patch.object(services, "start_ray_process", start_process):
        yield
