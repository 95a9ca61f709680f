"""Lists the variants of a comparison: named sets of values, crossed with the keys of `--vary`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from surg.engine.dotted_keys import Values, flatten
from surg.engine.yaml_files import read_yaml
from surg.errors import UserError
from surg.search.param_syntax import parse_parameters

MAX_VARIANTS = 1000

NamedVariants = Mapping[str, Mapping[str, Any] | None] | str | os.PathLike[str]


@dataclass(frozen=True)
class Variant:
    """One row of a comparison."""

    name: str | None  # None if the comparison has only `--vary`
    varied: Values  # its value of each key of `--vary`
    params: Values  # all recipe values that it sets


def list_variants(named: NamedVariants | None, vary: Mapping[str, Any]) -> list[Variant]:
    """Return every combination, in the order given. The last key changes fastest."""
    if named is None and not vary:
        raise UserError("There is nothing to compare. Give --vary KEY=A,B,C, or --variants FILE.")
    by_name: Mapping[Any, Values] = {None: {}} if named is None else _read_named_variants(named)
    parameters = parse_parameters(vary, "--vary")
    for key, parameter in parameters.items():
        if not parameter.is_finite():
            raise UserError(f"--vary {key}: a table needs A,B,C or LOW:HIGH:STEP, not a range.")
        if any(key in values for values in by_name.values()):
            raise UserError(f"{key} is given by both --vary and --variants. Remove one of them.")
    count = len(by_name) * prod(parameter.count() for parameter in parameters.values())
    if count > MAX_VARIANTS:
        raise UserError(f"A table has at most {MAX_VARIANTS} rows, not {count}. Use surg sweep.")

    choices = [parameter.all_values() for parameter in parameters.values()]
    grid = [dict(zip(parameters, chosen, strict=True)) for chosen in product(*choices)]
    variants = [
        Variant(name, varied, values | varied)
        for name, values in by_name.items()
        for varied in grid
    ]
    if any("seed" in variant.params for variant in variants):
        raise UserError("A variant cannot set the seed, since all share theirs. Use --seeds N.")
    return variants


def _read_named_variants(source: NamedVariants) -> dict[str, Values]:
    """Return each variant's values by dotted key, from a mapping or a YAML file of one."""
    written = source if isinstance(source, Mapping) else read_yaml(Path(source).expanduser())
    where = "variants" if isinstance(source, Mapping) else source
    if not written:
        raise UserError(f"{where}: list at least one variant.")
    for name, values in written.items():
        if not isinstance(name, str):
            raise UserError(f"{where}: the name {name} is not read as text. Put it in quotes.")
        if not isinstance(values, Mapping | None):
            raise UserError(
                f"{where}: '{name}' should be a variant's name, followed by its settings, as in "
                "'No fusion: {fuse.mode: none}'."
            )
    return {name: flatten(values or {}) for name, values in written.items()}
