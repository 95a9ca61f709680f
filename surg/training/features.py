"""What a warm worker keeps between stages: a frozen backbone's features, within a memory budget."""

import os
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from surg.errors import UserError
from surg.home import state_folder

Chunk = tuple[Tensor, ...]

BUDGET_VARIABLE = "SURG_FEATURE_CACHE_GB"
CPU_BUDGET_GB = 2.0
GPU_BUDGET_SHARE = 0.25
SPILL_PER_BUDGET_BYTE = 8


def default_budget(device: torch.device, gpu_share: float = 1.0) -> int:
    if chosen := os.environ.get(BUDGET_VARIABLE):
        try:
            return int(float(chosen) * 2**30)
        except ValueError:
            raise UserError(f"{BUDGET_VARIABLE} must be a number, not '{chosen}'.") from None
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        return int(total * gpu_share * GPU_BUDGET_SHARE)
    return int(CPU_BUDGET_GB * 2**30)


@dataclass
class _Kept:
    chunk: Chunk
    size: int
    spilled: bool
    last_stage: int


class FeatureCache:
    """Chunks of tensors by key. What does not fit spills to a memory-mapped file, bit for bit.

    Chunks that the current stage has used are never evicted: a stage passes over its chunks in
    turn, which would make plain least-recently-used eviction miss every time.
    """

    def __init__(self, budget: int) -> None:
        self._limits = {False: budget, True: budget * SPILL_PER_BUDGET_BYTE}  # by `spilled`
        self._used = {False: 0, True: 0}
        self._kept: OrderedDict[Hashable, _Kept] = OrderedDict()
        self._stage = 0

    @property
    def resident_bytes(self) -> int:
        return self._used[False]

    def begin_stage(self) -> None:
        self._stage += 1

    def clear(self) -> None:
        self._kept.clear()
        self._used = {False: 0, True: 0}

    def get(self, key: Hashable, compute: Callable[[], Chunk]) -> Chunk:
        """Callers must not change the tensors, and must move them to their device."""
        if key not in self._kept:
            chunk = compute()
            size = sum(tensor.nbytes for tensor in chunk)
            spilled = not self._make_room(size, spilled=False)
            if spilled:
                self._make_room(size, spilled=True)
                chunk = tuple(_spill(tensor) for tensor in chunk)
            self._kept[key] = _Kept(chunk, size, spilled, self._stage)
            self._used[spilled] += size
        self._kept.move_to_end(key)
        self._kept[key].last_stage = self._stage
        return self._kept[key].chunk

    def _make_room(self, size: int, *, spilled: bool) -> bool:
        for key, kept in list(self._kept.items()):
            if self._used[spilled] + size <= self._limits[spilled]:
                break
            if kept.spilled == spilled and kept.last_stage < self._stage:
                self._used[spilled] -= self._kept.pop(key).size
        return self._used[spilled] + size <= self._limits[spilled]


def _spill(tensor: Tensor) -> Tensor:
    # The file loses its name at once, so the system frees it with the tensor, even after a kill.
    with tempfile.NamedTemporaryFile(dir=state_folder("scratch")) as file:
        file.write(bytes(tensor.nbytes))  # a full disk must fail here, not as a bus error later
        file.flush()
        # Unlike Python's and NumPy's maps, this one keeps no file descriptor.
        mapped = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype)
    strides = torch.empty_like(tensor, device="meta").stride()
    return mapped.as_strided(tensor.shape, strides).copy_(tensor)
