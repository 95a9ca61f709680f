"""Runs plans of stages through a cache. It knows nothing about surgery, and needs no torch."""
