"""The optional parts of an installation, and the error for one that is missing."""

import shlex
from importlib.util import find_spec

from surg.errors import UserError

# Extra → the modules that it provides → what pip calls each. Keep in step with pyproject.toml.
EXTRAS = {
    "backgrounds": {"diffusers": "diffusers", "torchmetrics": "torchmetrics"},
    "cluster": {"boto3": "boto3", "psycopg": "psycopg[binary]"},
    "onnx": {"onnx": "onnx", "onnxruntime": "onnxruntime", "onnxscript": "onnxscript"},
    "smp": {"segmentation_models_pytorch": "segmentation-models-pytorch"},
}


def has_extra(extra: str) -> bool:
    """Return whether all of the extra's modules are installed, without importing them."""
    return all(find_spec(module) for module in EXTRAS[extra])


def require_extra(extra: str, feature: str, module: str | None = None) -> None:
    """Check that an extra is installed, or only `module` if the feature uses no more of it.

    Raises:
        UserError: It is missing. The message names its packages, because surg is not on PyPI.
    """
    installed = find_spec(module) if module else has_extra(extra)
    if not installed:
        packages = shlex.join(EXTRAS[extra].values())
        raise UserError(f"{feature} needs the '{extra}' extra. Run: pip install {packages}")
