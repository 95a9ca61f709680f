"""The SurgCSS pipeline: its recipe, presets and stages."""
