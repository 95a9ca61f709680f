"""Chooses the device and the precision, and sets them for training and for scoring."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

Precision = Literal["float32", "bfloat16"]

MIN_BFLOAT16_CUDA_CAPABILITY = (8, 0)


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def best_precision(device: torch.device) -> Precision:
    """Return bfloat16 if the hardware supports it natively. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= MIN_BFLOAT16_CUDA_CAPABILITY
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return "bfloat16" if native else "float32"


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    """Return a context manager that runs forward passes in this precision."""
    # A CUDA graph cannot capture autocast's cache of weights.
    return torch.autocast(
        device.type, torch.bfloat16, enabled=precision == "bfloat16", cache_enabled=False
    )


@contextmanager
def float32_inference() -> Iterator[None]:
    """Turn off gradients and cuDNN's TF32.

    Scoring needs full float32: bfloat16 or TF32 would round away a small fusion of weights.
    """
    tf32_was_allowed = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = tf32_was_allowed
