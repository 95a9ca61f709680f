"""The built-in pipelines, one folder each. A folder's `recipe.py` names its class as `RECIPE`."""
