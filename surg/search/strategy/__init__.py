"""Chooses which trials to run, to prune, and to rerun."""
