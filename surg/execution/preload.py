"""The first import of each Ray process on a node that we start. Importing surg restores HOME."""

import gc

gc.set_threshold(100_000)  # collections take a fifth of the time of importing Ray Train
