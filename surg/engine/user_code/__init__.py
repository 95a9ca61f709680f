"""Loads the classes that a recipe names as `path/to/file.py:Class`. See docs/own-code.md.

The file is read once, and from then on the class goes by its id, `Class@digest`. The digest covers
the code that the class uses. Stages and weight files hold the id, so no key depends on a path.
"""
