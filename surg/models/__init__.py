"""Encoders, decoders and post-processing, and the functions that build, save and load models."""
