"""Checks of imported frames: mask values, duplicates, and leaks between splits."""
