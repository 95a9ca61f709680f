#!/usr/bin/env python
"""Runs the `ray` command, with no telemetry and no probe of cloud metadata addresses."""

from surg.execution.local import without_cloud_probe

if __name__ == "__main__":
    from ray.scripts.scripts import main

    with without_cloud_probe():
        main()
