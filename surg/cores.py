"""Counts the cores that this process may use."""

import os


def allowed_cores() -> int:
    """Return the lesser of this process's CPU affinity and its container's CPU limit."""
    from joblib import cpu_count  # imported here, since it loads NumPy

    return int(cpu_count())


def usable_cores() -> int:
    """Return how many cores this process may keep busy, which is at least one.

    That is `allowed_cores`, or `OMP_NUM_THREADS` if it is less. In an actor or a task, Ray sets
    that variable if the user has not: to the CPUs that it reserved, or to 1.
    """
    cores = allowed_cores()
    # OpenMP allows a list, with one number for each level of nesting.
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return min(cores, int(requested))
    return cores
