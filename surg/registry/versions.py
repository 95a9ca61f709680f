"""MLflow's model registry: versions, aliases, and the way back."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock

from surg.errors import UserError, suggest
from surg.home import NAME_PATTERN, state_folder
from surg.redact import without_credentials
from surg.registry.lineage import LINEAGE_FILE, Lineage
from surg.tracking.store import connect, tracking_uri

CHAMPION = "champion"
BUNDLE_PATH = "artifacts/bundle"  # within an MLflow model
HISTORY_TAG = "surg.earlier."  # and an alias: the versions that held it, oldest first
TRIAL_TAG = "surg.trial"  # on the versions that we register
LONGEST_HISTORY = 200
LONGEST_DESCRIPTION = 5000  # MLflow's column, which PostgreSQL enforces


@dataclass(frozen=True)
class Version:
    model: str
    number: int
    aliases: list[str]
    tags: dict[str, str]
    created: float  # Unix time

    @property
    def uri(self) -> str:
        return f"models:/{self.model}/{self.number}"


def check_alias(alias: str) -> str:
    if not re.fullmatch(r"[\w-]{1,100}", alias) or re.fullmatch(r"(?i)latest|v\d+", alias):
        raise UserError(
            f"'{alias}' cannot be an alias. Use letters, digits, '_' and '-'; "
            "MLflow reserves 'latest' and names like 'v2'."
        )
    return alias


def _every(search: Callable[..., Any], *query: str) -> Iterator[Any]:
    page = None
    while page is None or page.token:
        page = search(*query, page_token=page.token if page else None)
        yield from page


class Registry:
    def __init__(self) -> None:
        from mlflow.exceptions import MlflowException
        from sqlalchemy.exc import SQLAlchemyError

        try:
            self.client = connect()
            self.names = sorted(m.name for m in _every(self.client.search_registered_models))
        except (MlflowException, SQLAlchemyError) as error:
            raise UserError(
                f"The model registry at {without_credentials(tracking_uri())} does not answer. "
                "Start it, or correct MLFLOW_TRACKING_URI; `surg doctor` tells more."
            ) from error

    def check_known(self, model: str) -> None:
        if model not in self.names:
            raise UserError(f"No model is named '{model}'. {suggest(model, self.names)}")

    def versions(self, model: str) -> list[Version]:
        """Oldest first; none for a name that is not registered."""
        if model not in self.names:
            return []
        aliases = self.client.get_registered_model(model).aliases
        # Other tools allow any name, and MLflow's filters have no dependable way to quote one.
        query = [f"name = '{model}'"] if re.fullmatch(r"[\w. -]+", model) else []
        versions = [
            Version(
                model,
                int(found.version),
                sorted(name for name, held in aliases.items() if str(held) == str(found.version)),
                dict(found.tags),
                found.creation_timestamp / 1000,
            )
            for found in _every(self.client.search_model_versions, *query)
            if found.name == model
        ]
        return sorted(versions, key=lambda version: version.number)

    def holder(self, model: str, alias: str) -> Version | None:
        return next((version for version in self.versions(model) if alias in version.aliases), None)

    def resolve(self, uri: str) -> Version:
        """`models:/NAME@ALIAS` or `models:/NAME/VERSION`. A bare name means its champion."""
        if not (parts := re.fullmatch(r"(?:models:/)?([^/@:]+)(?:@([\w-]+)|/(\d{1,9}))?", uri)):
            raise UserError(
                f"'{uri}' is no model. Write models:/NAME@{CHAMPION}, or give a model's folder."
            )
        model, alias, number = parts[1], parts[2] or CHAMPION, parts[3]
        self.check_known(model)
        versions = self.versions(model)
        for version in versions:
            if version.number == int(number) if number else alias in version.aliases:
                return version
        if number:
            known = ", ".join(str(version.number) for version in versions) or "none"
            raise UserError(f"The model '{model}' has no version {number}. It has: {known}.")
        aliases = [name for version in versions for name in version.aliases]
        raise UserError(f"The model '{model}' has no alias '{alias}'. {suggest(alias, aliases)}")

    def download(self, version: Version, part: str, folder: Path) -> Path:
        """A file or folder of the model."""
        from mlflow.artifacts import download_artifacts
        from mlflow.exceptions import MlflowException

        source = self.client.get_model_version_download_uri(version.model, str(version.number))
        try:
            uri = f"{source}/{part}".rstrip("/")
            return Path(download_artifacts(uri, dst_path=str(folder), tracking_uri=tracking_uri()))
        except (MlflowException, OSError) as error:
            raise UserError(
                f"{version.uri} has no {part or 'files'} at {without_credentials(source)}. Either "
                "surg did not promote it, or its files are gone: restore them, or promote again."
            ) from error

    def lineage(self, version: Version) -> Lineage | None:
        """None for a version that another tool registered, or whose record cannot be read."""
        with TemporaryDirectory() as folder, suppress(UserError):
            return Lineage.read(self.download(version, LINEAGE_FILE, Path(folder)))
        return None

    def add(self, model: str, run_id: str, tags: Mapping[str, str], card: str) -> Version:
        """Register the folder `model` among a run's artifacts."""
        if model not in self.names:
            self.client.create_registered_model(model)
            self.names.append(model)
        source = f"{self.client.get_run(run_id).info.artifact_uri}/model"
        made = self.client.create_model_version(
            model, source, run_id, dict(tags), description=card[:LONGEST_DESCRIPTION]
        )
        return self.resolve(f"models:/{model}/{made.version}")

    def move(self, alias: str, version: Version) -> Version | None:
        """Give the alias to this version. Returns the one that loses it."""
        holder = self.holder(version.model, alias)
        if holder and holder.number == version.number:
            return None
        if holder:  # noted first, so that a kill between the two cannot lose the way back
            self._set_history(version.model, alias, [*self._history(holder, alias), holder.number])
        self.client.set_registered_model_alias(version.model, alias, str(version.number))
        return holder

    def roll_back(self, model: str, alias: str, number: int | None) -> tuple[Version, Version]:
        """Return the alias to its previous holder, or to version `number`. Gives from and to."""
        holder = self.resolve(f"models:/{model}@{check_alias(alias)}")
        if number is not None:
            self.move(alias, target := self.resolve(f"models:/{model}/{number}"))
            return holder, target
        others = {v.number: v for v in self.versions(model) if v.number != holder.number}
        history = self._history(holder, alias)
        while history and history[-1] not in others:  # deleted since
            history.pop()
        if not history:
            raise UserError(
                f"No version held models:/{model}@{alias} before version {holder.number}. "
                f"To choose one, see `surg models list {model}` and add --to VERSION."
            )
        target = others[history.pop()]
        self.client.set_registered_model_alias(model, alias, str(target.number))
        self._set_history(model, alias, history)
        return holder, target

    def _history(self, holder: Version, alias: str) -> list[int]:
        tags = self.client.get_registered_model(holder.model).tags
        return list(json.loads(tags.get(HISTORY_TAG + alias, "[]")))

    def _set_history(self, model: str, alias: str, history: list[int]) -> None:
        text = json.dumps(history[-LONGEST_HISTORY:])
        self.client.set_registered_model_tag(model, HISTORY_TAG + alias, text)


@contextmanager
def changing_registry() -> Iterator[Registry]:
    """One at a time, so that two promotions cannot both pass the guard against the same holder."""
    with FileLock(state_folder("mlflow") / "registry.lock"):
        yield Registry()


def _is_registered(model: str) -> bool:
    try:
        return model in Registry().names
    except UserError:  # a saved folder must work while the registry is down
        return False


@contextmanager
def fetched_model(model: str, part: str = "") -> Iterator[Path]:
    """A model's folder, or a part of it. `model` is what `resolve` takes, or a folder."""
    if (Path(model) / BUNDLE_PATH).is_dir():
        if NAME_PATTERN.fullmatch(model) and _is_registered(model):
            raise UserError(
                f"'{model}' is both a folder here and a registered model, and the two can differ. "
                f"Write ./{model} or models:/{model}@{CHAMPION}."
            )
        if not (Path(model) / part).exists():
            raise UserError(f"The model in {model} has no {part}. Copy it again.")
        yield Path(model) / part
        return
    registry = Registry()
    with TemporaryDirectory() as folder:
        yield registry.download(registry.resolve(model), part, Path(folder))
