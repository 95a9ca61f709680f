"""Writes runs to MLflow, and serves its UI."""
