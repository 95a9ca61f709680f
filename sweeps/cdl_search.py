#!/usr/bin/env python
"""Search the Class Desensitization Loss's α, β, margin and learning rate.

Takes `surg sweep`'s options.
"""

from surg.cli.sweep import sweep_script

if __name__ == "__main__":
    sweep_script("cdl")
