"""Lets workers that were given a GPU compute on the CPU. Ray imports this in each of them."""

import os
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder


class _ReplaceOpenGpu(MetaPathFinder):
    """Waits for the module's import, since importing torch would slow down every other actor."""

    def find_spec(self, name, path, target=None):
        if name != "surg.execution.device" or os.environ.get("SURG_TEST_REAL_GPUS"):
            return None
        spec = PathFinder.find_spec(name, path)
        run_module = spec.loader.exec_module

        def run_and_replace(module):
            run_module(module)
            module.open_gpu = lambda: module.torch.device("cpu")

        spec.loader.exec_module = run_and_replace
        return spec


sys.meta_path.insert(0, _ReplaceOpenGpu())
