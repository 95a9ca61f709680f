"""Runs functions on a cluster's nodes, with the driver's settings."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray

from surg.engine.storage import VARIABLE, shared_storage
from surg.execution.resources import Resources
from surg.home import surg_home

DRIVER_ONLY_VARIABLES = ("SURG_HOME", "SURG_STUDY_URL")


class NodeCallError(Exception):
    """A function that was started on a node failed, timed out, or lost its node."""


@dataclass(frozen=True)
class RayNode:
    id: str
    address: str
    resources: Resources


def live_nodes() -> list[RayNode]:
    return [
        RayNode(node["NodeID"], node["NodeName"], node["Resources"])
        for node in ray.nodes()
        if node["Alive"]
    ]


def current_node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def node_selector(node_id: str) -> dict[str, str]:
    """Return the `label_selector` that places a Ray task or actor on this node."""
    return {"ray.io/node-id": node_id}


def _variables_for_workers() -> dict[str, str]:
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("SURG_") and name not in DRIVER_ONLY_VARIABLES
    }
    storage = shared_storage()
    return variables | {VARIABLE: storage.uri if storage else ""}


@dataclass(frozen=True)
class DriverSettings:
    """The driver's home, working directory and environment variables, which workers adopt."""

    node_id: str = field(default_factory=current_node_id)
    home: str = field(default_factory=lambda: str(surg_home()))
    folder: Path = field(default_factory=Path.cwd)  # recipes may name files by relative paths
    variables: dict[str, str] = field(default_factory=_variables_for_workers, repr=False)

    def apply(self) -> None:
        """Adopt these settings in the current process.

        Another node keeps its own home if it sets SURG_HOME, or if there is shared storage.
        """
        os.environ.update(self.variables)
        if self.folder.is_dir():
            os.chdir(self.folder)
        has_own_home = bool(os.environ.get("SURG_HOME") or self.variables[VARIABLE])
        if self.node_id == current_node_id() or not has_own_home:
            os.environ["SURG_HOME"] = self.home


def _call_with_settings(settings: DriverSettings, function: Callable[..., Any], *args: Any) -> Any:
    settings.apply()
    return function(*args)


def start_on_node(
    node: RayNode, settings: DriverSettings, function: Callable[..., Any], *args: Any, gpus: int = 0
) -> "ray.ObjectRef[Any]":
    """Start `function(*args)` on a node, with the driver's settings, and do not retry it."""
    # With max_calls=1 the process then exits, so no later task inherits the settings.
    remote_function = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_call_with_settings)
    placed = remote_function.options(num_gpus=gpus, label_selector=node_selector(node.id))
    call: ray.ObjectRef[Any] = placed.remote(settings, function, *args)
    return call


def wait_for_result(call: "ray.ObjectRef[Any]", timeout_seconds: float) -> Any:
    """Return the result of a call that `start_on_node` started, or raise NodeCallError."""
    try:
        return ray.get(call, timeout=timeout_seconds)
    except ray.exceptions.RayError as error:
        raise NodeCallError(root_cause(error)) from error


def root_cause(error: Exception) -> str:
    """Return the last line of an error's message, where Ray puts the error that it wraps."""
    return str(error).strip().rpartition("\n")[2]
