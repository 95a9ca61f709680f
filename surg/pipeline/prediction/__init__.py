"""Segmenting pictures and videos with a packaged model."""
