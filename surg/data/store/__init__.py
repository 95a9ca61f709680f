"""The Arrow store of imported datasets, their decoded frames, and previews."""
