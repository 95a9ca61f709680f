"""Counts the cores that this process may use."""

import os


def usable_cores() -> int:
    """Return how many cores this process may keep busy, which is at least one.

    That is the least of its CPU affinity, its container's CPU limit (cgroup v1 or v2, rounded up)
    and `OMP_NUM_THREADS`. In an actor or a task, Ray sets that variable if the user has not: to
    the CPUs that it reserved, or to 1.
    """
    from joblib import cpu_count  # imported here, since it loads NumPy

    cores: int = cpu_count()
    # OpenMP allows a list, with one number for each level of nesting.
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return min(cores, int(requested))
    return cores
