"""What a process keeps in memory between stages."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch

from surg.training.cpu_tuning import limit_threads, reuse_freed_memory
from surg.training.device import default_device
from surg.training.feature_cache import FeatureCache, default_budget

MAX_OBJECTS = 8


class Workspace:
    """A process's device, cached features and loaded objects. Keys are digests, so never stale."""

    def __init__(self, device: torch.device | None = None, gpu_share: float = 1.0) -> None:
        limit_threads()
        reuse_freed_memory()
        self.device = device or default_device()
        self.features = FeatureCache(default_budget(self.device, gpu_share))
        self._objects: OrderedDict[Hashable, Any] = OrderedDict()

    def get_or_load[T](self, key: Hashable, load: Callable[[], T]) -> T:
        """Return a recently used object, or load it. It is shared, so do not change it."""
        if key not in self._objects:
            self._objects[key] = load()
            if len(self._objects) > MAX_OBJECTS:
                self._objects.popitem(last=False)
        self._objects.move_to_end(key)
        loaded: T = self._objects[key]
        return loaded

    def clear(self) -> None:
        self._objects.clear()
        self.features.clear()
