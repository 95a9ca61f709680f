"""Instrument-free backgrounds. A module here is a source of the same name, `inpaint.source`."""
