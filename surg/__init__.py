"""Hyperparameter sweeps for surgical-instrument segmentation."""

import os
import time
from typing import TYPE_CHECKING, Any

from surg.quiet import silence_libraries

if TYPE_CHECKING:
    from surg.api import compare, load_model, promote, run, status, sweep, trials, write_report

__version__ = "0.1.0"
__all__ = ["compare", "load_model", "promote", "run", "status", "sweep", "trials", "write_report"]

IMPORTED_AT_NS = time.time_ns()  # a source file that is newer may differ from the imported code

# Ray and MLflow read these settings when imported, so they must be in place before anything else.
silence_libraries()
# By default torch's threads spin for milliseconds while they wait. If any other process wants a
# core, as our own driver does, that makes training some thirty times slower.
os.environ.setdefault("GOMP_SPINCOUNT", "20000")


def __getattr__(name: str) -> Any:
    """Import the API when it is first used, since every command imports this file."""
    if name not in __all__:
        raise AttributeError(f"module 'surg' has no attribute '{name}'")
    from surg import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
