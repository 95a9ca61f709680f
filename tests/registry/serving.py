"""Serves a promoted model with MLflow, in a process that cannot import surg."""

import json
import re
import subprocess
import urllib.request
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

from surg.tracking.store import tracking_uri
from tests.services import kill_process_tree
from tests.support import TOOLS, environment


def without_surg(folder):
    """Return the environment variables of a process that cannot import surg."""
    (shadow := folder / "shadow").mkdir()
    (shadow / "surg.py").write_text("raise ImportError('surg is not installed')")
    return {"PYTHONPATH": shadow, "MLFLOW_TRACKING_URI": tracking_uri()}


@contextmanager
def served(uri, folder):
    """Run `mlflow models serve`, and yield a function that posts to it.

    The server picks its own port, so that no other process can take it first.
    """
    words = ["models", "serve", "-m", uri, "--env-manager", "local", "-h", "127.0.0.1", "-p", "0"]
    with subprocess.Popen(
        [TOOLS / "mlflow", *words, "--timeout", "600"],
        cwd=folder,
        env=environment(**without_surg(folder), UVICORN_PORT=0),  # MLflow does not pass on a 0
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            yield partial(post, announced_address(server))
        finally:
            kill_process_tree(server.pid)


def announced_address(server):
    log = ""
    for line in server.stderr:
        log += line
        if found := re.search(r"running on (http://127\.0\.0\.1:\d+)", line):
            return found[1]
    pytest.fail(log)


def post(address, content):
    body = json.dumps(content).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{address}/invocations", body, headers)
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(request) as response:
        return np.array(json.load(response)["predictions"])
