"""Hides credentials in text that is printed or logged to MLflow."""

import re
from typing import Any

MAX_CAUSE_LENGTH = 200


def without_credentials(text: str) -> str:
    """Hide the user and password of every URI in the text, and secrets in its query."""
    text = re.sub(r"(?<=://)[^\s'\"]*@", "***@", text)
    return re.sub(r"(?i)([?&]\w*(?:password|secret|token|key|sig)\w*=)[^&\s'\"]+", r"\1***", text)


def redacted(value: Any) -> Any:
    """Return a copy of plain data, with the credentials of any URI in it hidden."""
    if isinstance(value, dict):
        return {key: redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted(item) for item in value]
    return without_credentials(value) if isinstance(value, str) else value


def cause_of(error: BaseException) -> str:
    """Return an error's first line, shortened and without credentials, to quote in a message."""
    first_line = without_credentials(str(error)).strip().partition("\n")[0]
    return first_line[:MAX_CAUSE_LENGTH]
