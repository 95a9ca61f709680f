"""Finds duplicates: frames that are listed twice, and two files for one frame."""

import filecmp
from collections.abc import Hashable, Iterable
from pathlib import Path

from surg.data.checks.findings import Findings


def find_duplicates(keys: Iterable[Hashable | None]) -> list[list[int]]:
    """Return the positions of each key that occurs more than once. None equals nothing."""
    positions_by_key: dict[Hashable, list[int]] = {}
    for position, key in enumerate(keys):
        if key is not None:
            positions_by_key.setdefault(key, []).append(position)
    return [positions for positions in positions_by_key.values() if len(positions) > 1]


def unique_files[Key: Hashable](
    files: Iterable[tuple[Key, Path]], findings: Findings
) -> dict[Key, Path]:
    """Return the first file for each key, and record a problem for any other that differs.

    An identical copy, as from an archive that was unpacked twice, does no harm.
    """
    listed = list(files)
    for first, *repeats in find_duplicates(key for key, _ in listed):
        _, original = listed[first]
        for repeat in repeats:
            _, path = listed[repeat]
            if not _same_content(path, original):
                findings.problem(path, f"is for the same frame as {original}. Keep one of them.")
    first_by_key: dict[Key, Path] = {}
    for key, path in listed:
        first_by_key.setdefault(key, path)
    return first_by_key


def _same_content(one: Path, other: Path) -> bool:
    try:
        return one == other or filecmp.cmp(one, other, shallow=False)
    except OSError:
        return False
