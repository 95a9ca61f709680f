"""Writes runs to MLflow. Each has an identity tag, so writing it again makes no duplicate."""

import hashlib
import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

from mlflow.entities import Metric, Param, RunTag, ViewType
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from surg.tracking.experiments import own_experiment_id
from surg.tracking.store import connect

IDENTITY_TAG = "surg.identity"
VIEW_NAME = "leaderboard"
MAX_NAME_LENGTH = 240
MAX_VALUE_LENGTH = 5000


@dataclass(kw_only=True)
class Run:
    """The contents of an MLflow run, for `Experiment.write`."""

    identity: str  # our own id for it, which is known before MLflow assigns one
    name: str
    status: str = "FINISHED"  # the name of an MLflow RunStatus
    params: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    curves: Mapping[str, list[tuple[int, float]]] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    files: dict[str, Path | str] = field(default_factory=dict)  # artifact → a file, or its text
    started: float = field(default_factory=time.time)
    ended: float | None = None


class _StoredRun(NamedTuple):
    run_id: str
    status: str  # the name of an MLflow RunStatus, or DELETED
    artifact_uri: str


def _safe_name(name: str) -> str:
    """Return a metric or parameter name that MLflow accepts.

    MLflow refuses most punctuation, which users' class names may contain. A changed name gets a
    hash of the original, so that different names stay different.
    """
    parts = [re.sub(r"[^\w\- .]|^\.+$|^$", "_", part) for part in name.split("/")]
    cleaned = "/".join(parts)
    if cleaned == name and len(name) <= MAX_NAME_LENGTH:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:6]
    return f"{cleaned[:MAX_NAME_LENGTH]}-{digest}"


def _as_text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return text[:MAX_VALUE_LENGTH]


class Experiment:
    """An MLflow experiment that runs are written to."""

    def __init__(self, experiment_id: str) -> None:
        self.client = connect()
        self.id = experiment_id
        self._runs: dict[str, _StoredRun] = {}  # by identity

    @classmethod
    def named(cls, name: str) -> Self:
        """Return the user's own experiment of this name. It is created if it does not exist."""
        return cls(own_experiment_id(connect(), name))

    def load(self, identity_prefix: str) -> None:
        """Look up the existing runs whose identity starts with this prefix.

        Call it before `write`, which otherwise creates them again. It includes the runs that a
        user has deleted, so that they stay deleted.
        """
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
                self._runs[run.data.tags[IDENTITY_TAG]] = _StoredRun(
                    run.info.run_id, status, run.info.artifact_uri
                )

    def run_id(self, identity: str) -> str | None:
        """Return MLflow's id for a run that was loaded or written, or else None."""
        return self._runs[identity].run_id if identity in self._runs else None

    def has_status(self, identity: str, status: str) -> bool:
        """Return whether the run has this status. A deleted run counts as having any."""
        return identity in self._runs and self._runs[identity].status in (status, "DELETED")

    def write(self, run: Run) -> str:
        """Create or update the run, and return its id.

        The status is set last, so a run that has its final status is fully written.
        """
        start_ms = int(run.started * 1000)
        tags = {name: _as_text(value) for name, value in run.tags.items()}
        if run.identity not in self._runs:
            tags[IDENTITY_TAG] = run.identity
            info = self.client.create_run(self.id, start_ms, tags, run.name).info
            self._runs[run.identity] = _StoredRun(info.run_id, "RUNNING", info.artifact_uri)
            tags = {}  # the new run has them already
        run_id, old_status, artifact_uri = self._runs[run.identity]
        if old_status == "DELETED":
            return run_id

        points = [(name, 0, value) for name, value in run.metrics.items()]
        for name, curve in run.curves.items():
            points += [(name, step, value) for step, value in curve]
        # With a fixed timestamp, MLflow stores a point only once, however often it is written.
        metrics = [Metric(_safe_name(name), value, start_ms, step) for name, step, value in points]
        params = [Param(_safe_name(name), _as_text(value)) for name, value in run.params.items()]
        if metrics or params or tags:
            self.client.log_batch(run_id, metrics, params, [RunTag(*tag) for tag in tags.items()])
        self._upload(artifact_uri, run.files)

        if run.status != "RUNNING":
            end_ms = int((run.ended or time.time()) * 1000)
            self.client.set_terminated(run_id, run.status, end_ms)
        elif old_status != "RUNNING":
            self.client.update_run(run_id, "RUNNING")
        self._runs[run.identity] = _StoredRun(run_id, run.status, artifact_uri)
        return run_id

    def _upload(self, artifact_uri: str, files: Mapping[str, Path | str]) -> None:
        if not files:
            return
        with TemporaryDirectory() as folder:
            for name, content in files.items():
                path = Path(folder, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, Path):
                    path.symlink_to(content)
                else:
                    path.write_text(content, "utf-8")
            # `client.log_artifacts` would fetch the whole run, only to find this URI.
            get_artifact_repository(artifact_uri, self.client.tracking_uri).log_artifacts(folder)

    def link(self, run_id: str) -> str:
        """Return a run's URL, relative to the MLflow UI."""
        return f"#/experiments/{self.id}/runs/{run_id}"

    def set_view(self, metrics: Sequence[str], params: Sequence[str], *, ascending: bool) -> None:
        """Save a view of the complete trials with these columns, sorted by the first metric.

        MLflow's default view hides every metric and parameter.
        """
        sort_column, *metric_columns = [f"metrics.`{_safe_name(name)}`" for name in metrics]
        param_columns = [f"params.`{_safe_name(name)}`" for name in params]
        view = {
            "searchFilter": "tags.state = 'COMPLETE'",
            "orderByKey": sort_column,
            "orderByAsc": ascending,
            "selectedColumns": [sort_column, *param_columns, *metric_columns],
        }
        tag = f"mlflow.sharedViewState.{VIEW_NAME}"
        self.client.set_experiment_tag(self.id, tag, json.dumps(view))


def view_link(experiment_id: str) -> str:
    """Return the URL of the experiment's saved view, relative to the MLflow UI."""
    query = f"viewStateShareKey={VIEW_NAME}&workflowType=machine_learning"
    return f"#/experiments/{experiment_id}/runs?{query}"
