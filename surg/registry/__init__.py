"""Promotes trials to versions in MLflow's model registry, and reads them back."""
