#!/usr/bin/env python
"""Find the best model for a dataset, within a time budget. Takes `surg sweep`'s options."""

from surg.cli.sweep import sweep_script

if __name__ == "__main__":
    sweep_script("segment")
