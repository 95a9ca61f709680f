"""The segmentation network: building it, and saving and loading its weights."""
