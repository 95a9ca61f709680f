#!/usr/bin/env python
"""Search RoSIS's prompts, in training and at inference. Takes `surg sweep`'s options."""

from surg.cli.sweep import sweep_script

if __name__ == "__main__":
    sweep_script("prompt")
