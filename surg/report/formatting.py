"""Formats parameter values and trial states as text."""

import json
from collections import Counter
from collections.abc import Iterable

STATE_LABELS = {
    "COMPLETE": "complete",
    "PRUNED": "pruned",
    "FAIL": "failed",
    "RUNNING": "running",
    "WAITING": "interrupted",
}


def count_states(states: Iterable[str]) -> str:
    """Return the number of trials in each state, as in "3 complete, 1 failed"."""
    counts = Counter(states)
    parts = [f"{counts[state]:,} {label}" for state, label in STATE_LABELS.items() if counts[state]]
    return ", ".join(parts) or "none"


def format_exact(value: object) -> str:
    """Return a string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def format_short(value: object) -> str:
    """Format a value for a table, with floats rounded to four significant digits."""
    return f"{value:.4g}" if isinstance(value, float) else format_exact(value)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
