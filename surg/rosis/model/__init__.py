"""The text-prompted networks, and all the code that inference needs.

Promoted models carry a copy of this folder, so it imports nothing of surg.

Shapes in comments: B is the batch, H × W an image's size, C channels, N pixels in a sequence, and
L tokens. The attribute names of modules are the keys of stored weights, so do not rename them.
"""
