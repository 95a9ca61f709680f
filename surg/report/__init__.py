"""Writes a sweep's HTML report, and exports its trials as tables."""
