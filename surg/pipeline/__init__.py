"""The base classes of built-in and plug-in pipelines: `Recipe`, `Stage` and `Node`."""
