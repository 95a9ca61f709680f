"""Hyperparameter sweeps for surgical-instrument segmentation."""

from surg.quiet import silence_libraries

__version__ = "0.1.0"

# Ray and MLflow read these settings when imported, so they must be in place before anything else.
silence_libraries()
