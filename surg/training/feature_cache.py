"""The feature cache, in which a worker keeps a frozen backbone's features between stages."""

import os
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from surg.errors import UserError
from surg.home import state_folder

Chunk = tuple[Tensor, ...]  # the tensors of one batch of frames
Tier = Literal["memory", "disk"]

BUDGET_VARIABLE = "SURG_FEATURE_CACHE_GB"
CPU_BUDGET_GB = 2.0
GPU_BUDGET_FRACTION = 0.25
DISK_BUDGET_FACTOR = 8  # times the memory budget


def default_budget(device: torch.device, gpu_share: float = 1.0) -> int:
    """Return the cache's memory budget in bytes, for a worker with this share of its GPU."""
    if gigabytes := os.environ.get(BUDGET_VARIABLE):
        try:
            return int(float(gigabytes) * 2**30)
        except (ValueError, OverflowError):
            raise UserError(f"{BUDGET_VARIABLE} must be a number, not '{gigabytes}'.") from None
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        return int(total * gpu_share * GPU_BUDGET_FRACTION)
    return int(CPU_BUDGET_GB * 2**30)


@dataclass
class _CachedChunk:
    chunk: Chunk
    size: int  # in bytes
    tier: Tier
    last_stage: int  # the number of the stage that last used it


class FeatureCache:
    """A least-recently-used cache of chunks. What exceeds the budget spills to disk, losslessly.

    Chunks that the current stage has used are never evicted. A stage cycles through its chunks,
    so plain least-recently-used eviction would miss every time.
    """

    def __init__(self, budget: int) -> None:
        self._budgets: dict[Tier, int] = {"memory": budget, "disk": budget * DISK_BUDGET_FACTOR}
        self._used: dict[Tier, int] = {"memory": 0, "disk": 0}
        self._chunks: OrderedDict[Hashable, _CachedChunk] = OrderedDict()
        self._stage = 0

    @property
    def resident_bytes(self) -> int:
        """Return the size of the chunks that have not been spilled."""
        return self._used["memory"]

    def begin_stage(self) -> None:
        """Allow the chunks of earlier stages to be evicted."""
        self._stage += 1

    def clear(self) -> None:
        self._chunks.clear()
        self._used = {"memory": 0, "disk": 0}

    def get(self, key: Hashable, compute: Callable[[], Chunk]) -> Chunk:
        """Return the chunk for `key`, and compute it if it is not cached.

        Callers must not modify the tensors. They must move them to their own device, since
        spilled ones are on the CPU.
        """
        if key not in self._chunks:
            self._add(key, compute())
        self._chunks.move_to_end(key)
        cached = self._chunks[key]
        cached.last_stage = self._stage
        return cached.chunk

    def _add(self, key: Hashable, chunk: Chunk) -> None:
        size = sum(tensor.nbytes for tensor in chunk)
        tier: Tier = "memory"
        self._evict_for(size, tier)
        if not self._fits(size, tier):
            tier = "disk"
            self._evict_for(size, tier)  # the current stage's chunks may exceed this budget
            chunk = tuple(_spill(tensor) for tensor in chunk)
        self._chunks[key] = _CachedChunk(chunk, size, tier, self._stage)
        self._used[tier] += size

    def _fits(self, size: int, tier: Tier) -> bool:
        return self._used[tier] + size <= self._budgets[tier]

    def _evict_for(self, size: int, tier: Tier) -> None:
        """Evict earlier stages' chunks, oldest first, until `size` bytes fit or none is left."""
        for key, cached in list(self._chunks.items()):
            if self._fits(size, tier):
                return
            if cached.tier == tier and cached.last_stage < self._stage:
                del self._chunks[key]
                self._used[tier] -= cached.size


def _spill(tensor: Tensor) -> Tensor:
    """Return a copy of the tensor, with the same strides, in a memory-mapped file."""
    # The file is unlinked at once, so the system frees it with the tensor, even after a kill.
    with tempfile.NamedTemporaryFile(dir=state_folder("scratch")) as file:
        file.write(bytes(tensor.nbytes))  # a full disk must fail here, not as a bus error later
        file.flush()
        # Unlike Python's and NumPy's memory maps, this one keeps no file descriptor open.
        mapped = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype)
    strides = torch.empty_like(tensor, device="meta").stride()
    return mapped.as_strided(tensor.shape, strides).copy_(tensor)
