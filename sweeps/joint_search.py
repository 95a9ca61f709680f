#!/usr/bin/env python
"""Search the incremental method, blending, CDL and DWF together. Takes `surg sweep`'s options."""

from surg.cli.sweep import sweep_script

if __name__ == "__main__":
    sweep_script("joint")
