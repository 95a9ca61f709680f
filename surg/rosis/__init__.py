"""Text-prompted segmentation: RoSIS and its baselines."""
