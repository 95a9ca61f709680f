"""Stores imported datasets in Arrow files, decodes their frames, and draws previews."""
