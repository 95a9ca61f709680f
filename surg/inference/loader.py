"""Loading a packaged model with the code that it carries, so that it outlives changes to ours.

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
    # A package name of its own, so that models of different releases can share a process.
    package = types.ModuleType(f"segmenter_{uuid.uuid4().hex}")
    package.__path__ = [str(folder / CODE_FOLDER)]
    sys.modules[package.__name__] = package
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    module = importlib.import_module(f"{package.__name__}.segmenter")
    # The code in models from release 0.1.0 has no SEGMENTER, and calls its class Segmenter.
    segmenter_class = module.SEGMENTER if hasattr(module, "SEGMENTER") else module.Segmenter
    return segmenter_class(folder, device)
