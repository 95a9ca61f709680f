"""Loads a model bundle with the code stored in it, so that changes to surg cannot break it.

Promoted models carry a copy of this file too, so it imports nothing of surg.
"""

import importlib
import sys
import types
import uuid
from pathlib import Path
from typing import Any

import torch

CODE_FOLDER = "inference"


def load_segmenter(folder: Path, device: torch.device | None = None) -> Any:
    """Import the bundle's code and return its segmenter, by default on the GPU if there is one."""
    # A unique package name lets models of different releases share a process.
    package = types.ModuleType(f"segmenter_{uuid.uuid4().hex}")
    package.__path__ = [str(folder / CODE_FOLDER)]
    sys.modules[package.__name__] = package
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    module = importlib.import_module(f"{package.__name__}.segmenter")
    # The code in models from release 0.1.0 has no SEGMENTER, and calls its class Segmenter.
    segmenter_class = module.SEGMENTER if hasattr(module, "SEGMENTER") else module.Segmenter
    return segmenter_class(folder, device)
