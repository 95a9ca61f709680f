"""Writing runs to MLflow. A run is found by its identity, so writing it again never doubles it."""

import hashlib
import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from urllib.parse import quote

from mlflow.entities import Metric, Param, RunTag, ViewType
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from surg.tracking.store import artifact_root, connect

IDENTITY_TAG = "surg.identity"
VIEW = "leaderboard"
LONGEST_NAME = 240
LONGEST_VALUE = 5000


@dataclass(kw_only=True)
class Run:
    identity: str
    name: str
    status: str = "FINISHED"  # MLflow's name
    params: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    curves: Mapping[str, list[tuple[int, float]]] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    files: dict[str, Path | str] = field(default_factory=dict)  # artifact → a file, or its text
    started: float = field(default_factory=time.time)
    ended: float | None = None


class _Known(NamedTuple):
    run_id: str
    status: str
    artifact_uri: str


def safe_name(name: str) -> str:
    """MLflow refuses most punctuation, and class names are the user's. Distinct names stay so."""
    parts = [re.sub(r"[^\w\- .]|^\.+$|^$", "_", part) for part in name.split("/")]
    if (safe := "/".join(parts)) == name and len(name) <= LONGEST_NAME:
        return name
    return f"{safe[:LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def as_text(value: object) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:LONGEST_VALUE]


class Experiment:
    def __init__(self, name: str) -> None:
        self.client = connect()
        self.id = self._open(name)
        self._known: dict[str, _Known] = {}  # by identity

    def _open(self, name: str) -> str:
        from mlflow.exceptions import MlflowException

        if (found := self.client.get_experiment_by_name(name)) is None:
            root = artifact_root()
            location = f"{root}/{quote(name)}" if root else None
            tags = {"mlflow.experimentKind": "custom_model_development"}  # opens on the runs table
            try:
                return str(self.client.create_experiment(name, location, tags))
            except MlflowException:
                if (found := self.client.get_experiment_by_name(name)) is None:
                    raise  # it was not another process, creating it first
        if found.lifecycle_stage == "deleted":
            self.client.restore_experiment(found.experiment_id)
        return str(found.experiment_id)

    def load(self, identity_prefix: str) -> None:
        """Learn which of these runs exist already. Runs that the user deleted stay deleted."""
        page = None
        while page is None or page.token:
            page = self.client.search_runs(
                [self.id],
                f"tags.`{IDENTITY_TAG}` LIKE '{identity_prefix}%'",
                ViewType.ALL,
                page_token=page.token if page else None,
            )
            for run in page:
                status = "DELETED" if run.info.lifecycle_stage == "deleted" else run.info.status
                self._known[run.data.tags[IDENTITY_TAG]] = _Known(
                    run.info.run_id, status, run.info.artifact_uri
                )

    def run_id(self, identity: str) -> str | None:
        return self._known[identity].run_id if identity in self._known else None

    def has(self, identity: str, status: str) -> bool:
        return identity in self._known and self._known[identity].status in (status, "DELETED")

    def write(self, run: Run) -> str:
        """The status changes last, so a run that has it is whole."""
        started = int(run.started * 1000)
        tags = {name: as_text(value) for name, value in run.tags.items()}
        if run.identity not in self._known:
            tags[IDENTITY_TAG] = run.identity
            created = self.client.create_run(self.id, started, tags, run.name)
            self._known[run.identity] = _Known(
                created.info.run_id, "RUNNING", created.info.artifact_uri
            )
            tags = {}
        run_id, status, artifact_uri = self._known[run.identity]
        if status == "DELETED":
            return run_id
        points = [(name, 0, value) for name, value in run.metrics.items()]
        points += [(name, *point) for name, curve in run.curves.items() for point in curve]
        # With a fixed time, MLflow takes a point that is written twice for one.
        metrics = [Metric(safe_name(name), value, started, step) for name, step, value in points]
        params = [Param(safe_name(name), as_text(value)) for name, value in run.params.items()]
        if metrics or params or tags:
            self.client.log_batch(run_id, metrics, params, [RunTag(*tag) for tag in tags.items()])
        self._upload(artifact_uri, run.files)
        if run.status != "RUNNING":
            self.client.set_terminated(run_id, run.status, int((run.ended or time.time()) * 1000))
        elif status != "RUNNING":
            self.client.update_run(run_id, "RUNNING")
        self._known[run.identity] = _Known(run_id, run.status, artifact_uri)
        return run_id

    def _upload(self, artifact_uri: str, files: Mapping[str, Path | str]) -> None:
        if not files:
            return
        with TemporaryDirectory() as folder:
            for name, content in files.items():
                (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, Path):
                    path.symlink_to(content)
                else:
                    path.write_text(content, "utf-8")
            # The client would read the whole run back, only to learn this address.
            get_artifact_repository(artifact_uri, self.client.tracking_uri).log_artifacts(folder)

    def link(self, run_id: str) -> str:
        """Relative to the MLflow UI."""
        return f"#/experiments/{self.id}/runs/{run_id}"

    def set_view(self, metrics: Sequence[str], params: Sequence[str], *, ascending: bool) -> None:
        """Save a table of the trials, sorted by the first metric. MLflow's own hides them all."""
        columns = [f"metrics.`{safe_name(name)}`" for name in metrics]
        columns[1:1] = [f"params.`{safe_name(name)}`" for name in params]
        view = {
            "searchFilter": "tags.state = 'COMPLETE'",
            "orderByKey": columns[0],
            "orderByAsc": ascending,
            "selectedColumns": columns,
        }
        self.client.set_experiment_tag(self.id, f"mlflow.sharedViewState.{VIEW}", json.dumps(view))


def view_link(experiment_id: str) -> str:
    """Relative to the MLflow UI."""
    return (
        f"#/experiments/{experiment_id}/runs?viewStateShareKey={VIEW}&workflowType=machine_learning"
    )
