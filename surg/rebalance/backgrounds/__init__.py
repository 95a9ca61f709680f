"""Sources of instrument-free backgrounds.

Each module here that defines `SOURCE` is a choice for `inpaint.source`, under the module's name.
Every recipe imports these modules, so they import heavy libraries only inside functions.
"""

import pkgutil
from importlib import import_module

from surg.rebalance.backgrounds.source import BackgroundSource


def find_sources() -> dict[str, type[BackgroundSource]]:
    """Return the `SOURCE` class of each module in this package, by module name."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    modules = {name: import_module(f"{__name__}.{name}") for name in names}
    return {name: module.SOURCE for name, module in modules.items() if hasattr(module, "SOURCE")}
