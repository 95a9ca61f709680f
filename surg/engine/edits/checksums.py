"""The checksums of surg's code as it ships. `make checksums` runs this module to rewrite them.

Code that matches them is no edit, and adds nothing to a key. An upgrade brings new checksums along
with the new code, so it keeps the cache and stored sweeps valid, unless it raises a stage's
version.
"""

import json
from functools import cache
from pathlib import Path
from typing import TypedDict

from xxhash import xxh3_64_hexdigest

from surg.engine.edits.definitions import parse_module
from surg.engine.edits.sources import built_in_modules, find_source

CHECKSUMS_FILE = Path(__file__).with_name("checksums.json")


class ModuleChecksums(TypedDict):
    file: str  # of the bytes: a file that still matches it need not be parsed
    definitions: dict[str, str]  # name → digest


@cache
def shipped_checksums() -> dict[str, ModuleChecksums]:
    """Return the stored checksums, by module name."""
    checksums: dict[str, ModuleChecksums] = json.loads(CHECKSUMS_FILE.read_bytes())
    return checksums


def package_of(module: str, path: Path) -> str:
    """Return the package from which the module's relative imports start."""
    return module if path.name == "__init__.py" else module.rpartition(".")[0]


def compute_checksums() -> dict[str, ModuleChecksums]:
    """Return the checksums of surg's files as they are on disk, by module name."""
    checksums = {}
    for module in built_in_modules():
        path = find_source(module)
        assert path is not None
        source = path.read_bytes()
        parsed = parse_module(source, module, package_of(module, path))
        digests = {name: definition.digest for name, definition in parsed.definitions.items()}
        checksums[module] = ModuleChecksums(file=xxh3_64_hexdigest(source), definitions=digests)
    return checksums


def write_checksums() -> None:
    # One line per module, so that git can merge changes to different modules.
    lines = [
        f"{json.dumps(module)}: {json.dumps(checksums, sort_keys=True)}"
        for module, checksums in compute_checksums().items()
    ]
    CHECKSUMS_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    write_checksums()
