"""The RoSIS recipe: its settings, presets and stages."""
