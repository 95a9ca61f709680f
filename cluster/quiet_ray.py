#!/usr/bin/env python
"""Runs the `ray` command, with no telemetry and no probe of cloud metadata addresses."""

import os
import sys

from surg.execution.local import create_token_if_missing, quiet_environment, ray_program

if __name__ == "__main__":
    if "--head" in sys.argv:
        create_token_if_missing()
    os.execvpe(ray_program(), [ray_program(), *sys.argv[1:]], quiet_environment(*sys.argv))
