"""Decoders. Each module is one: its name is the setting's value, and `DECODER` is the class."""
