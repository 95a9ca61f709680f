"""Sweeps: search spaces, the stored study, and the driver that runs the trials."""
