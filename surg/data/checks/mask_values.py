"""Checks that every value in a mask is declared, and maps the values to classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from surg.data.checks.findings import BadFile, examples
from surg.data.store.dataset import IGNORE

Colour = tuple[int, int, int]
MaskValue = int | Colour

SCALE_TO_16_BIT = 257  # converting 8 bits to 16 multiplies by this


def collapse_grey(value: MaskValue) -> MaskValue:
    """Return a grey such as (7, 7, 7) as 7, and any other value unchanged."""
    if isinstance(value, tuple) and len(set(value)) == 1:
        return value[0]
    return value


@dataclass(frozen=True)
class Legend:
    """Maps the values in mask files to indices into the source's classes, or to `IGNORE`."""

    indices: Mapping[MaskValue, int]
    advice: str = "Check that the file is an unchanged copy of the download."  # ends the error
    fallback: int | None = None  # the index of undeclared values; None makes them an error
    undeclared_seen: set[MaskValue] = field(default_factory=set, compare=False)

    def index_of(self, value: MaskValue) -> int | None:
        """Return the class index of a value, or None if the value is undeclared.

        A grey matches whether it is stored in 8 bits, in 16 bits or as RGB.
        """
        if value in self.indices:
            return self.indices[value]
        if isinstance(value, tuple):
            return self.indices.get(collapse_grey(value))
        value_8_bit, remainder = divmod(value, SCALE_TO_16_BIT)
        if remainder == 0 and value_8_bit in self.indices:
            return self.indices[value_8_bit]
        return self.indices.get((value, value, value))

    def is_class(self, value: MaskValue) -> bool:
        return self.index_of(value) not in (None, IGNORE)


def check_mask_values(path: Path, values: Sequence[MaskValue], legend: Legend) -> list[int]:
    """Return the class index of each distinct value of a mask.

    Raises:
        BadFile: A value is undeclared, and the legend has no fallback.
    """
    indices, undeclared = [], []
    for value in values:
        index = legend.index_of(value)
        if index is None:
            undeclared.append(collapse_grey(value))
            index = legend.fallback
        if index is not None:
            indices.append(index)
    if undeclared and legend.fallback is None:
        listed = examples(dict.fromkeys(undeclared), 8)
        raise BadFile(path, f"has undeclared values: {listed}. {legend.advice}")
    legend.undeclared_seen.update(undeclared)
    return indices
