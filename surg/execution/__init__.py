"""Runs trials on Ray Tune and Ray Train. No other package imports Ray."""
