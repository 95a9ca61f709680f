"""Saves and loads standalone models, and runs them on pictures and videos."""
