"""Detects edits to the code that a stage uses, so that the cache never answers for old code."""
