"""Says who is logged in to a tracking server, and turns its refusals into clear errors."""

import configparser
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from urllib.parse import unquote, urlsplit

from surg.errors import UserError
from surg.redact import cause_of, without_credentials
from surg.tracking.store import tracking_uri, uses_tracking_server

CREDENTIALS_FILE = "~/.mlflow/credentials"
UNUSED_TAG = "surg.permission-check"
UNKNOWN_HOST = "Invalid Host header"  # a 403 that has nothing to do with the user


class PermissionDeniedError(UserError):
    """The server knows the user, but does not allow what they asked for."""


def login_name() -> str | None:
    """Return the name that MLflow's client logs in with, or None if it uses none."""
    if not uses_tracking_server():
        return None
    if name := urlsplit(tracking_uri()).username:
        return unquote(name)
    if name := os.environ.get("MLFLOW_TRACKING_USERNAME"):
        return name
    credentials = configparser.ConfigParser()
    credentials.read(Path(CREDENTIALS_FILE).expanduser())
    return credentials.get("mlflow", "mlflow_tracking_username", fallback=None)


def describe_user() -> str:
    """Return the user as the subject of a message."""
    name = login_name()
    return f"The MLflow user '{name}'" if name else "This MLflow login"


def http_status(error: Exception) -> int | None:
    """Return the HTTP status of a failed call to MLflow, or None if the error has none."""
    from mlflow.exceptions import MlflowException

    if isinstance(error, MlflowException):
        return int(error.get_http_status_code())
    response = getattr(error, "response", None)  # artifacts raise the errors of `requests`
    return getattr(response, "status_code", None)


def is_denied(error: Exception) -> bool:
    """Return whether the server refused a call for lack of permission."""
    return http_status(error) == HTTPStatus.FORBIDDEN and UNKNOWN_HOST not in str(error)


def may_edit(delete_tag: Callable[[str, str], object], resource: str) -> bool:
    """Return whether the user may change an experiment or a registered model.

    It deletes a tag that does not exist, which needs the permission but changes nothing.
    """
    try:
        delete_tag(resource, UNUSED_TAG)
    except Exception as error:
        if is_denied(error):
            return False
        if http_status(error) != HTTPStatus.NOT_FOUND:
            raise
    return True


def permission_error(action: str, fix: str) -> PermissionDeniedError:
    return PermissionDeniedError(f"{describe_user()} may not {action}. {fix}")


@contextmanager
def explain_refusals(action: str, fix: str = "Ask the server's administrator.") -> Iterator[None]:
    """Raise UserError if the server refuses the login, or the user's `action`."""
    try:
        yield
    except Exception as error:
        if is_denied(error):
            raise permission_error(action, fix) from None
        if http_status(error) == HTTPStatus.UNAUTHORIZED:
            raise UserError(
                f"MLflow at {without_credentials(tracking_uri())} refuses the login. "
                "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD for your account."
            ) from None
        raise


@contextmanager
def explain_outage() -> Iterator[None]:
    """Raise UserError if MLflow fails, as when its server is down."""
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        uri = without_credentials(tracking_uri())
        raise UserError(
            f"MLflow at {uri} cannot be used ({cause_of(error)}). Check MLFLOW_TRACKING_URI."
        ) from None
