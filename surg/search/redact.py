"""What a sweep shows to people and to MLflow holds no credentials."""

from typing import Any

from surg.home import without_credentials

LONGEST_CAUSE = 200


def redacted(value: Any) -> Any:
    """Plain data, without the credentials of any URI in it."""
    if isinstance(value, dict):
        return {key: redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted(item) for item in value]
    return without_credentials(value) if isinstance(value, str) else value


def cause_of(error: BaseException) -> str:
    """One short line, to quote in a message of ours."""
    return without_credentials(str(error)).strip().partition("\n")[0][:LONGEST_CAUSE]
