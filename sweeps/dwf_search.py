#!/usr/bin/env python
"""Search Dynamic Weight Fusion's mode, top-k and λ. Takes `surg sweep`'s options."""

from surg.cli.sweep import sweep_script

if __name__ == "__main__":
    sweep_script("dwf")
