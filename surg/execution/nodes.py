"""Where each node keeps its state, and whether the nodes can work together."""

import os
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import ray

from surg.engine.storage import VARIABLE, shared_storage
from surg.errors import UserError
from surg.home import state_folder, surg_home

PROBE_SECONDS = 120
DRIVER_ONLY = ("SURG_HOME", "SURG_STUDY_URL")


def _this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def _driver_variables() -> dict[str, str]:
    ours = {name: value for name, value in os.environ.items() if name.startswith("SURG_")}
    storage = shared_storage()
    handed = {name: value for name, value in ours.items() if name not in DRIVER_ONLY}
    return handed | {VARIABLE: storage.uri if storage else ""}


@dataclass(frozen=True)
class DriverSettings:
    """What a worker takes over from the driver."""

    node: str = field(default_factory=_this_node)
    home: str = field(default_factory=lambda: str(surg_home()))
    folder: Path = field(default_factory=Path.cwd)  # recipes may name files by relative paths
    variables: dict[str, str] = field(default_factory=_driver_variables, repr=False)

    def apply(self) -> None:
        """Another node keeps its own home, unless the driver's is all that there is to share."""
        os.environ.update(self.variables)
        if self.folder.is_dir():
            os.chdir(self.folder)
        has_own = bool(os.environ.get("SURG_HOME") or self.variables[VARIABLE])
        if self.node == _this_node() or not has_own:
            os.environ["SURG_HOME"] = self.home


def _sees(settings: DriverSettings, token: str) -> bool:
    settings.apply()
    if storage := shared_storage():
        return storage.exists(f"probes/{token}")
    return Path(surg_home(), "probes", token).exists()


def check_nodes_share_state(settings: DriverSettings) -> None:
    others = [
        node
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] != settings.node and node["Resources"].get("CPU")
    ]
    if not others:
        return
    token, storage = uuid.uuid4().hex, shared_storage()
    (local := state_folder("probes") / token).touch()
    if storage:
        storage.write(f"probes/{token}", b"")
    probe = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_sees)
    asked = {
        probe.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote(
            settings, token
        ): node
        for node in others
    }
    try:
        answered, _ = ray.wait(list(asked), num_returns=len(asked), timeout=PROBE_SECONDS)
        blind = sorted({asked[answer]["NodeName"] for answer in answered if _is_blind(answer)})
    finally:
        local.unlink()
        if storage:
            storage.remove(f"probes/{token}")
    if blind:
        mend = (
            f"cannot read {VARIABLE}. Check its mount or credentials there."
            if storage
            else f"do not see {settings.home}. Set {VARIABLE} to a folder or bucket that all share."
        )
        raise UserError(f"The nodes at {', '.join(blind)} {mend}")


def _is_blind(answer: "ray.ObjectRef[bool]") -> bool:
    try:
        return not ray.get(answer)
    except ray.exceptions.RayTaskError:
        return True
    except ray.exceptions.RayError:  # the node has just been lost, which a sweep survives
        return False
