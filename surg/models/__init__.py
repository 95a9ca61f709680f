"""DeepLabv3+, and the functions that build, save and load it."""
