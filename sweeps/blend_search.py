#!/usr/bin/env python
"""Search the blended set's size, blend number, mode and source. Takes `surg sweep`'s options."""

from surg.cli.sweep import sweep_script

if __name__ == "__main__":
    sweep_script("blend")
