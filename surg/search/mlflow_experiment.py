"""Finds the MLflow experiment that holds a sweep's runs.

Users who share a study database can open each other's sweeps. A sweep's runs stay in one
experiment, whoever syncs it, since the record has room for only one id per run.
"""

from urllib.parse import urlsplit

from surg.search.record import Record
from surg.tracking.permissions import login_name, permission_error
from surg.tracking.store import connect, tracking_uri

SWEEP_RUN_NOTE = "mlflow/sweep"  # in the record: the id of the sweep's parent run


def claim_new_sweep(record: Record) -> None:
    """Record the driver's user as the sweep's owner, unless MLflow has the sweep already.

    After an outage, another user's sync would otherwise put it in that user's experiment.
    """
    if record.note(SWEEP_RUN_NOTE) is None:
        _set_owner(record)


def sweep_experiment_id(record: Record) -> str:
    """Return the id of the experiment to write the sweep to. It is created if need be.

    Raises:
        PermissionDeniedError: The sweep is another user's, who has not let this one write to it.
    """
    from surg.tracking.experiments import experiment_id_of_run, open_for_writing, own_experiment_id

    client = connect()
    action = f"write the runs of the sweep '{record.name}'"
    run_id = record.note(SWEEP_RUN_NOTE)
    owner = record.note(_owner_note())
    owner_name = f"'{owner}'" if owner else "its owner"
    ask_owner = f"Ask {owner_name} to run `surg ui`, which writes them"

    if experiment_id := experiment_id_of_run(client, run_id):
        experiment = client.get_experiment(experiment_id)
        if open_for_writing(client, experiment):
            return experiment_id
        fix = f"{ask_owner}, or for EDIT permission on the experiment '{experiment.name}'."
        raise permission_error(action, fix)

    if owner in (None, login_name()):
        experiment_id = own_experiment_id(client, record.name)
        _set_owner(record)
        return experiment_id
    if run_id is None:
        fix = f"{ask_owner}, or run the sweep's command again to make it yours."
    else:
        fix = f"{ask_owner}, or for EDIT permission on the sweep's experiment."
    raise permission_error(action, fix)


def _set_owner(record: Record) -> None:
    user = login_name()
    if record.note(_owner_note()) != user:
        record.set_note(_owner_note(), user)


def _owner_note() -> str:
    """Return the key of the note that names the sweep's owner. A login is one server's."""
    _, _, server = urlsplit(tracking_uri()).netloc.rpartition("@")
    return f"mlflow-user/{server}"
