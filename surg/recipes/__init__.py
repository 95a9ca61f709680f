"""The built-in pipelines, one folder each. Its `recipe.py` names the class as `RECIPE`."""
