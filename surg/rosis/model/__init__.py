"""The networks, and all that inference needs.

Promoted models carry a copy of this folder, so it imports nothing of surg.
"""
