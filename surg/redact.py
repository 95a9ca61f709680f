"""What is shown to people, or to MLflow, holds no credentials."""

import re
from typing import Any

LONGEST_CAUSE = 200


def without_credentials(text: str) -> str:
    """Hide the user and password of every URI in the text, and secrets in its query."""
    text = re.sub(r"(?<=://)[^\s'\"]*@", "***@", text)
    return re.sub(r"(?i)([?&]\w*(?:password|secret|token|key|sig)\w*=)[^&\s'\"]+", r"\1***", text)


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
