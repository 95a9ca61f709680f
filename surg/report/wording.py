"""How values read in a report."""

import json
from collections import Counter
from collections.abc import Iterable

STATE_WORDS = {
    "COMPLETE": "complete",
    "PRUNED": "pruned",
    "FAIL": "failed",
    "RUNNING": "running",
    "WAITING": "interrupted",
}


def count_states(states: Iterable[str]) -> str:
    counts = Counter(states)
    found = [f"{counts[state]:,} {word}" for state, word in STATE_WORDS.items() if counts[state]]
    return ", ".join(found) or "none"


def exact(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def brief(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else exact(value)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
