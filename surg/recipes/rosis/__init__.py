"""The RoSIS pipeline: its recipe, presets and stages."""
