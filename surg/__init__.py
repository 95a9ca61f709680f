"""Hyperparameter sweeps for surgical-instrument segmentation."""

import os

from surg.quiet import silence_libraries

__version__ = "0.1.0"

# Ray and MLflow read these settings when imported, so they must be in place before anything else.
silence_libraries()
# By default torch's threads spin for milliseconds while they wait. If any other process wants a
# core, as our own driver does, that makes training some thirty times slower.
os.environ.setdefault("GOMP_SPINCOUNT", "20000")
