"""The overlapped protocol: which classes, frames and labels each step may see."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from surg.data.store.dataset import IGNORE
from surg.data.store.frames import Frames, Pixels, Rows
from surg.errors import UserError, suggest
from surg.settings import Settings


class Step(Settings):
    """Classes are the dataset's ids. A model's channels are background, `old`, then `new`."""

    old: tuple[int, ...]
    new: tuple[int, ...]

    @property
    def channels(self) -> tuple[int, ...]:
        return (0, *self.old, *self.new)

    @property
    def old_channel_count(self) -> int:
        """Background included."""
        return 1 + len(self.old)

    def training_rows(self, frames: Frames) -> Rows:
        rows = frames.rows("train")
        shown = frames.present[rows][:, self.new]
        if missing := [frames.classes[self.new[at]] for at in np.flatnonzero(~shown.any(0))]:
            raise UserError(
                f"No training frame shows {', '.join(missing)} at this data.size. "
                "Add frames, or leave the class out of data.class_order."
            )
        return rows[shown.any(1)]

    def training_labels(self, masks: Pixels) -> Pixels:
        """Channel numbers, with past and future classes as background."""
        table = np.zeros(IGNORE + 1, np.uint8)
        table[list(self.new)] = range(self.old_channel_count, len(self.channels))
        table[IGNORE] = IGNORE
        return table[masks]


def plan_steps(
    classes: Sequence[str], task: str | None, class_order: Sequence[str] | None
) -> list[Step]:
    """Task `x-y` learns x classes, then y per step. By default: half of them, then one by one."""
    order = _class_ids(classes, class_order)
    if task is None:
        task = f"{(len(order) + 1) // 2}-1"
    if not (parts := re.fullmatch(r"([1-9]\d*)-([1-9]\d*)", task)):
        raise UserError(f"data.task: '{task}' is not of the form x-y, such as 2-1.")
    base, increment = int(parts[1]), int(parts[2])
    if base > len(order) or (len(order) - base) % increment:
        fitting = [
            f"{x}-{y}" for x in range(1, len(order) + 1) for y in range(1, len(order) + 1)
            if (len(order) - x) % y == 0 and (x < len(order) or y == 1)
        ]  # fmt: skip
        raise UserError(
            f"data.task: {task} does not fit the {len(order)} instrument classes "
            f"({', '.join(classes[class_id] for class_id in order)}). {suggest(task, fitting)}"
        )
    ends = [0, *range(base, len(order) + 1, increment)]
    return [
        Step(old=tuple(order[:start]), new=tuple(order[start:end])) for start, end in pairwise(ends)
    ]


def _class_ids(classes: Sequence[str], class_order: Sequence[str] | None) -> list[int]:
    if class_order is None:
        return list(range(1, len(classes)))
    ids = {name.casefold(): class_id for class_id, name in enumerate(classes) if class_id}
    for name in class_order:
        if name.casefold() not in ids:
            raise UserError(
                f"data.class_order: '{name}' is no instrument class. {suggest(name, classes[1:])}"
            )
    order = [ids[name.casefold()] for name in class_order]
    if repeated := {classes[class_id] for class_id in order if order.count(class_id) > 1}:
        raise UserError(f"data.class_order: {', '.join(sorted(repeated))} stands twice.")
    return order
