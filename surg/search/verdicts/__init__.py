"""Compares a sweep's winner with its baseline, on the validation and test splits."""
