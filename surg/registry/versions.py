"""Reads and changes MLflow's model registry: versions, aliases and rollback."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock

from surg.errors import UserError, suggest
from surg.home import NAME_PATTERN, state_folder
from surg.redact import without_credentials
from surg.registry.lineage import LINEAGE_FILE, Lineage
from surg.tracking.permissions import (
    PermissionDeniedError,
    explain_refusals,
    is_denied,
    may_edit,
    permission_error,
)
from surg.tracking.store import connect, tracking_uri, uses_tracking_server

CHAMPION = "champion"
BUNDLE_PATH = "artifacts/bundle"  # within an MLflow model
# Followed by an alias. The tag lists the versions that had this alias before, oldest first.
HISTORY_TAG = "surg.earlier."
TRIAL_TAG = "surg.trial"  # on each version that surg registers
MAX_HISTORY_LENGTH = 200
MAX_DESCRIPTION_LENGTH = 5000  # the size of MLflow's column, which PostgreSQL enforces
MODEL_URI = re.compile(
    r"(?:models:/)?(?P<model>[^/@:]+)(?:@(?P<alias>[\w-]+)|/(?P<number>\d{1,9}))?"
)


@dataclass(frozen=True)
class Version:
    """One version of a registered model."""

    model: str
    number: int
    aliases: list[str]
    tags: dict[str, str]
    created: float  # Unix time

    @property
    def uri(self) -> str:
        return f"models:/{self.model}/{self.number}"


def check_alias(alias: str) -> str:
    """Return the alias. Raise UserError if MLflow would reject it."""
    if not re.fullmatch(r"[\w-]{1,100}", alias) or re.fullmatch(r"(?i)latest|v\d+", alias):
        raise UserError(
            f"'{alias}' cannot be an alias. Use letters, digits, '_' and '-'; "
            "MLflow reserves 'latest' and names like 'v2'."
        )
    return alias


def _all_pages(search: Callable[..., Any], *query: str) -> Iterator[Any]:
    """Yield the results on all pages of one of MLflow's searches."""
    page = None
    while page is None or page.token:
        page = search(*query, page_token=page.token if page else None)
        yield from page


class Registry:
    """A connection to the model registry. Creating one raises UserError if that is down."""

    def __init__(self) -> None:
        from mlflow.exceptions import MlflowException
        from sqlalchemy.exc import SQLAlchemyError

        try:
            with explain_refusals("list models"):
                self.client = connect()
                models = _all_pages(self.client.search_registered_models)
                self.names = sorted(model.name for model in models)  # those that the user may read
        except (MlflowException, SQLAlchemyError) as error:
            raise UserError(
                f"The model registry at {without_credentials(tracking_uri())} does not answer. "
                "Start it, or correct MLFLOW_TRACKING_URI; `surg doctor` tells more."
            ) from error

    def check_known(self, model: str) -> None:
        """Raise UserError if no model that the user may read has this name."""
        if model in self.names:
            return
        suggestion = suggest(model, self.names)
        if self._may_be_hidden(model):
            raise permission_error(
                f"read a model named '{model}', if there is one",
                f"Ask its owner for READ permission on it. Of those you may read: {suggestion}",
            )
        raise UserError(f"No model is named '{model}'. {suggestion}")

    def check_may_promote(self, model: str) -> None:
        """Raise UserError unless the user may add a version to this model, or create it."""
        if not uses_tracking_server():
            return
        if model in self.names:
            is_allowed = may_edit(self.client.delete_registered_model_tag, model)
        else:
            is_allowed = not self._may_be_hidden(model) or self._is_name_free(model)
        if not is_allowed:
            raise permission_error(
                f"change the model '{model}', which is another user's",
                "Promote under another name, with --model NAME or `surg run --promote NAME`, "
                "or ask its owner for EDIT permission on it.",
            )

    def _may_be_hidden(self, model: str) -> bool:
        """Return whether the server refuses to say if this model exists."""
        from mlflow.exceptions import MlflowException

        try:
            self.client.get_registered_model(model)
        except MlflowException as error:
            return is_denied(error)
        return False

    def _is_name_free(self, model: str) -> bool:
        """Return whether a model of this name can be created. Only trying it tells."""
        with explain_refusals(f"create the model '{model}'"):
            is_created = self._create_model(model)
            if is_created:  # a promotion that fails must leave nothing registered
                self.client.delete_registered_model(model)
        return is_created

    def _create_model(self, model: str) -> bool:
        """Create a model without versions. Return False if it exists."""
        from mlflow.exceptions import MlflowException

        try:
            self.client.create_registered_model(model)
        except MlflowException as error:
            if error.error_code == "RESOURCE_ALREADY_EXISTS":
                return False
            raise
        return True

    def versions(self, model: str) -> list[Version]:
        """Return a model's versions, oldest first. An unknown model has none."""
        if model not in self.names:
            return []
        aliases = self.client.get_registered_model(model).aliases
        # Other tools allow any name, and MLflow's filters have no dependable way to quote one.
        query = [f"name = '{model}'"] if re.fullmatch(r"[\w. -]+", model) else []
        versions = []
        for found in _all_pages(self.client.search_model_versions, *query):
            if found.name != model:
                continue
            number = int(found.version)
            version = Version(
                model=model,
                number=number,
                aliases=sorted(alias for alias, target in aliases.items() if int(target) == number),
                tags=dict(found.tags),
                created=found.creation_timestamp / 1000,
            )
            versions.append(version)
        return sorted(versions, key=lambda version: version.number)

    def version_with_alias(self, model: str, alias: str) -> Version | None:
        return next((version for version in self.versions(model) if alias in version.aliases), None)

    def resolve(self, uri: str) -> Version:
        """Return the version that `models:/NAME@ALIAS` or `models:/NAME/VERSION` names.

        A bare name means the model's champion.
        """
        match = MODEL_URI.fullmatch(uri)
        if not match:
            raise UserError(
                f"'{uri}' is not a model. Write models:/NAME@{CHAMPION}, or give a model's folder."
            )
        model = match["model"]
        self.check_known(model)
        versions = self.versions(model)

        if number := match["number"]:
            for version in versions:
                if version.number == int(number):
                    return version
            known = ", ".join(str(version.number) for version in versions) or "none"
            raise UserError(f"The model '{model}' has no version {number}. It has: {known}.")

        alias = match["alias"] or CHAMPION
        for version in versions:
            if alias in version.aliases:
                return version
        aliases = [name for version in versions for name in version.aliases]
        raise UserError(f"The model '{model}' has no alias '{alias}'. {suggest(alias, aliases)}")

    def download(self, version: Version, part: str, folder: Path) -> Path:
        """Download a file or subfolder of a version, or all of it if `part` is empty."""
        from mlflow.artifacts import download_artifacts
        from mlflow.exceptions import MlflowException

        source = self.client.get_model_version_download_uri(version.model, str(version.number))
        uri = f"{source}/{part}".rstrip("/")
        try:
            with explain_refusals(
                f"read the files of {version.uri}",
                "Ask the user who promoted it for READ permission on their experiment "
                "'surg models', which holds them.",
            ):
                path = download_artifacts(uri, dst_path=str(folder), tracking_uri=tracking_uri())
        except (MlflowException, OSError) as error:
            raise UserError(
                f"{version.uri} has no {part or 'files'} at {without_credentials(source)}. Either "
                "surg did not promote it, or its files are gone: restore them, or promote again."
            ) from error
        return Path(path)

    def lineage(self, version: Version) -> Lineage | None:
        """Return a version's lineage, or None if it has no readable one, as from another tool."""
        with TemporaryDirectory() as folder:
            try:
                return Lineage.read(self.download(version, LINEAGE_FILE, Path(folder)))
            except PermissionDeniedError:  # it may well have one
                raise
            except UserError:
                return None

    def add(self, model: str, run_id: str, tags: Mapping[str, str], card: str) -> Version:
        """Register a run's artifact folder `model/` as a new version."""
        if model not in self.names:
            self._create_model(model)  # another user may have been quicker
            self.names.append(model)
        source = f"{self.client.get_run(run_id).info.artifact_uri}/model"
        created = self.client.create_model_version(
            model, source, run_id, dict(tags), description=card[:MAX_DESCRIPTION_LENGTH]
        )
        return self.resolve(f"models:/{model}/{created.version}")

    def move_alias(self, alias: str, version: Version) -> Version | None:
        """Give the alias to this version. Return the version that loses it, if any does."""
        model = version.model
        previous = self.version_with_alias(model, alias)
        if previous and previous.number == version.number:
            return None
        if previous:  # recorded first, so that a rollback works after a crash in between
            self._set_history(model, alias, [*self._history(model, alias), previous.number])
        self.client.set_registered_model_alias(model, alias, str(version.number))
        return previous

    def roll_back(self, model: str, alias: str, number: int | None) -> tuple[Version, Version]:
        """Move the alias to version `number`, or else to the version that had it before.

        Return the version that loses the alias, and the one that gets it.
        """
        current = self.resolve(f"models:/{model}@{check_alias(alias)}")
        if number is not None:
            target = self.resolve(f"models:/{model}/{number}")
            self.move_alias(alias, target)
            return current, target

        others = {version.number: version for version in self.versions(model)}
        others.pop(current.number, None)
        history = self._history(model, alias)
        while history and history[-1] not in others:  # that version has been deleted
            history.pop()
        if not history:
            raise UserError(
                f"No version held models:/{model}@{alias} before version {current.number}. "
                f"To choose one, see `surg models list {model}` and add --to VERSION."
            )
        target = others[history.pop()]
        self.client.set_registered_model_alias(model, alias, str(target.number))
        self._set_history(model, alias, history)
        return current, target

    def _history(self, model: str, alias: str) -> list[int]:
        tags = self.client.get_registered_model(model).tags
        return list(json.loads(tags.get(HISTORY_TAG + alias, "[]")))

    def _set_history(self, model: str, alias: str, history: list[int]) -> None:
        text = json.dumps(history[-MAX_HISTORY_LENGTH:])
        self.client.set_registered_model_tag(model, HISTORY_TAG + alias, text)


@contextmanager
def locked_registry() -> Iterator[Registry]:
    """Yield the registry under a lock, to change it.

    Without the lock, two promotions could both be compared with the same champion.
    """
    with (
        FileLock(state_folder("mlflow") / "registry.lock"),
        explain_refusals("change this model", "Ask its owner for EDIT permission on it."),
    ):
        yield Registry()


def _is_registered(model: str) -> bool:
    try:
        return model in Registry().names
    except UserError:  # a saved folder must work while the registry is down
        return False


@contextmanager
def fetch_model(model: str, part: str = "") -> Iterator[Path]:
    """Yield the path of a model's files, or of a part of them.

    `model` is a saved folder, or a URI for `Registry.resolve`, which is downloaded temporarily.
    """
    if (Path(model) / BUNDLE_PATH).is_dir():
        if NAME_PATTERN.fullmatch(model) and _is_registered(model):
            raise UserError(
                f"'{model}' is both a folder here and a registered model, and the two can differ. "
                f"Write ./{model} or models:/{model}@{CHAMPION}."
            )
        path = Path(model, part)
        if not path.exists():
            raise UserError(f"The model in {model} has no {part}. Copy it again.")
        yield path
        return
    registry = Registry()
    with TemporaryDirectory() as folder:
        yield registry.download(registry.resolve(model), part, Path(folder))
