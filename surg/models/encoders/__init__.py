"""Encoders. Each module is one library's networks, and its `ENCODER` is the class."""
