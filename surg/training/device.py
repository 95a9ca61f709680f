"""Devices and precision."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

Precision = Literal["float32", "bfloat16"]

FIRST_CUDA_WITH_BFLOAT16 = (8, 0)
# malloc.h's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD
MALLOC_OPTIONS = {-1: 512 * 2**20, -2: 64 * 2**20, -3: 32 * 2**20}


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def best_precision(device: torch.device) -> Precision:
    """bfloat16 where the hardware has it; emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= FIRST_CUDA_WITH_BFLOAT16
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return "bfloat16" if native else "float32"


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    # A CUDA graph cannot capture the cache of cast weights.
    return torch.autocast(
        device.type, torch.bfloat16, enabled=precision == "bfloat16", cache_enabled=False
    )


@contextmanager
def exact_inference() -> Iterator[None]:
    """Scoring runs in true float32: bfloat16 or TF32 would round a small fusion step away."""
    allowed = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = allowed


def reuse_freed_memory() -> None:
    """glibc returns large blocks to the system at once, and the page faults of taking them back
    cost a small network on a CPU a third of its time."""
    if platform.libc_ver()[0] == "glibc":
        for option, size in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)
