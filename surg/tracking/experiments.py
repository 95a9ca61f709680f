"""Chooses the MLflow experiment that a user writes to.

On a server with logins, an experiment belongs to the user who created it. So the first user gets
the plain name, such as `surg stages`, and each other user gets `surg stages (USER)`.
"""

import getpass
from http import HTTPStatus
from urllib.parse import quote

from mlflow import MlflowClient
from mlflow.entities import Experiment as StoredExperiment
from mlflow.exceptions import MlflowException

from surg.tracking.permissions import (
    http_status,
    is_denied,
    login_name,
    may_edit,
    permission_error,
)
from surg.tracking.store import artifact_root, uses_tracking_server

CREATOR_TAG = "surg.user"  # the login name of the user who created the experiment


def own_experiment_id(client: MlflowClient, name: str) -> str:
    """Return the id of the user's experiment of this name. It is created or restored if need be."""
    if experiment_id := _open_if_own(client, name):
        return experiment_id
    personal_name = f"{name} ({login_name() or getpass.getuser()})"
    if experiment_id := _open_if_own(client, personal_name):
        return experiment_id
    raise permission_error(
        f"create or write to the experiment '{name}', nor '{personal_name}'",
        "Ask the server's administrator for the right to create experiments, or to rename these.",
    )


def experiment_id_of_run(client: MlflowClient, run_id: str | None) -> str | None:
    """Return the id of a run's experiment, or None if the user cannot see such a run."""
    if run_id is None:
        return None
    try:
        return str(client.get_run(run_id).info.experiment_id)
    except MlflowException as error:
        # A server with logins gives the same answer for a hidden run as for a missing one.
        if is_denied(error) or http_status(error) == HTTPStatus.NOT_FOUND:
            return None
        raise


def open_for_writing(client: MlflowClient, experiment: StoredExperiment) -> bool:
    """Restore the experiment if it was deleted, and return whether the user may write to it."""
    if experiment.lifecycle_stage == "deleted":
        try:
            client.restore_experiment(experiment.experiment_id)
        except MlflowException as error:
            if is_denied(error):
                return False
            raise
    if not uses_tracking_server():
        return True
    return may_edit(client.delete_experiment_tag, experiment.experiment_id)


def _open_if_own(client: MlflowClient, name: str) -> str | None:
    """Return the id of the experiment with exactly this name, or None if it is another user's."""
    try:
        experiment = client.get_experiment_by_name(name) or _create(client, name)
    except MlflowException as error:
        if is_denied(error):
            return None
        raise
    # An administrator may write anywhere, but the creator would then see and control those runs.
    creator = experiment.tags.get(CREATOR_TAG)
    user = login_name()
    if creator and user and creator != user:
        return None
    return str(experiment.experiment_id) if open_for_writing(client, experiment) else None


def _create(client: MlflowClient, name: str) -> StoredExperiment:
    root = artifact_root()
    location = f"{root}/{quote(name)}" if root else None
    tags = {"mlflow.experimentKind": "custom_model_development"}  # opens on the runs table
    if user := login_name():
        tags[CREATOR_TAG] = user
    try:
        return client.get_experiment(client.create_experiment(name, location, tags))
    except MlflowException:  # another process may have created it first
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            raise
        return experiment
