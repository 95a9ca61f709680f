"""Checks of a dataset: undeclared mask values, duplicate frames, and leaks between splits."""
