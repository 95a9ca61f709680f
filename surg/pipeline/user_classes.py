"""Loads the classes that a recipe's values name as `file.py:Class`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from surg.continual.method import Method
from surg.engine.user_code.files import (
    find_user_class,
    names_a_file,
    read_user_file,
    register_class,
    split_reference,
)
from surg.engine.user_code.importer import UserFile
from surg.errors import UserError
from surg.models.network import Decoder, Encoder
from surg.training.losses import Loss, loss_weights

BASE_CLASSES: dict[str, type] = {
    "incremental.method": Method,
    "model.backbone": Encoder,
    "model.decoder": Decoder,
}
LOSS_SUFFIX = ".loss"  # each section that trains has this setting


class UserSetting(NamedTuple):
    """A setting that names one of the user's classes or, in a sum of losses, several."""

    given: str  # as the user wrote it
    resolved: str  # with class ids in place of `file.py:Class`
    files: dict[str, UserFile]  # by the path that the user wrote


def references_in(key: str, value: Any) -> list[str]:
    """Return each `file.py:Class` in a setting's value."""
    if not isinstance(value, str):
        return []
    if key.endswith(LOSS_SUFFIX):
        return [name for name in loss_weights(value) if names_a_file(name)]
    return [value] if key in BASE_CLASSES and names_a_file(value) else []


def load_user_settings(
    values: Mapping[str, Any], stored_files: Mapping[str, UserFile]
) -> dict[str, UserSetting]:
    """Load the classes that these values name, and return those settings by key.

    A file is read from disk only if `stored_files` lacks its path.

    Raises:
        UserError: A file is missing or broken, or its class is of the wrong kind.
    """
    settings = {}
    files = dict(stored_files)  # each is read once, so that all settings see one version
    for key, value in values.items():
        if references_in(key, value):
            try:
                settings[key] = _load_setting(key, value, files)
            except UserError as error:
                raise UserError(f"{key}: {error}") from error
            files |= settings[key].files
    return settings


def _load_setting(key: str, value: str, stored_files: Mapping[str, UserFile]) -> UserSetting:
    resolved = value
    files = {}
    # The longest first, since one reference can be part of another.
    for reference in sorted(references_in(key, value), key=len, reverse=True):
        path, class_name = split_reference(reference)
        files[path] = stored_files.get(path) or read_user_file(path)
        class_id = register_class(files[path], class_name)
        find_user_class(class_id, BASE_CLASSES.get(key, Loss))
        resolved = resolved.replace(reference, class_id)
    return UserSetting(value, resolved, files)
