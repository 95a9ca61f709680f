"""Ordinary supervised training on all classes."""
