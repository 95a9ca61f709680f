"""The overlapped protocol, which splits a task into steps and selects each step's training data.

A step trains on every frame that shows one of its new classes, and only those are labelled.
"""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from surg.data.store.dataset import IGNORE
from surg.data.store.frames import Frames, Pixels, Rows
from surg.errors import UserError, suggest
from surg.settings import Settings


class Step(Settings):
    """The dataset's ids of the classes that earlier steps learned, and that this one adds."""

    old: tuple[int, ...]
    new: tuple[int, ...]

    @property
    def channels(self) -> tuple[int, ...]:
        """Return the class id of each of the model's output channels."""
        return (0, *self.old, *self.new)

    @property
    def old_channel_count(self) -> int:
        """Return the number of old classes, plus one for background."""
        return 1 + len(self.old)

    def training_rows(self, frames: Frames) -> Rows:
        """Return the training frames that show a new class.

        Raises:
            UserError: One of the new classes is in no training frame.
        """
        rows = frames.rows("train")
        present = frames.present[rows][:, self.new]  # frames × new classes
        missing = [frames.classes[self.new[index]] for index in np.flatnonzero(~present.any(0))]
        if missing:
            raise UserError(
                f"No training frame shows {', '.join(missing)} at this data.size. "
                "Add frames, or leave the class out of data.class_order."
            )
        return rows[present.any(1)]

    def training_labels(self, masks: Pixels) -> Pixels:
        """Convert class ids to channel numbers. Old and future classes become background."""
        channel_of_class = np.zeros(IGNORE + 1, np.uint8)
        channel_of_class[list(self.new)] = range(self.old_channel_count, len(self.channels))
        channel_of_class[IGNORE] = IGNORE
        return channel_of_class[masks]


class SingleStep(Step):
    """Ordinary supervised training: all classes at once, on all training frames."""

    old: tuple[int, ...] = ()

    def training_rows(self, frames: Frames) -> Rows:
        return frames.rows("train")


def plan_steps(
    classes: Sequence[str], task: str | None, class_order: Sequence[str] | None
) -> list[Step]:
    """Return the steps of a task. Task `x-y` learns x classes, and then y more in each step.

    The default task learns half of the classes, and then one at a time.
    """
    order = _ordered_class_ids(classes, class_order)
    if task is None:
        task = f"{(len(order) + 1) // 2}-1"
    match = re.fullmatch(r"([1-9]\d*)-([1-9]\d*)", task)
    if not match:
        raise UserError(f"data.task: '{task}' is not of the form x-y, such as 2-1.")
    base, increment = int(match[1]), int(match[2])
    if base > len(order) or (len(order) - base) % increment:
        names = ", ".join(classes[class_id] for class_id in order)
        raise UserError(
            f"data.task: {task} does not fit the {len(order)} instrument classes "
            f"({names}). {suggest(task, _valid_tasks(len(order)))}"
        )
    boundaries = [0, *range(base, len(order) + 1, increment)]
    return [
        Step(old=tuple(order[:start]), new=tuple(order[start:end]))
        for start, end in pairwise(boundaries)
    ]


def _valid_tasks(class_count: int) -> list[str]:
    """Return the tasks that divide this many classes evenly. A single step is listed once."""
    sizes = range(1, class_count + 1)
    return [
        f"{base}-{increment}"
        for base in sizes
        for increment in sizes
        if (class_count - base) % increment == 0 and (base < class_count or increment == 1)
    ]


def _ordered_class_ids(classes: Sequence[str], class_order: Sequence[str] | None) -> list[int]:
    """Return the ids of the classes in `class_order`, ignoring case; by default, of all."""
    if class_order is None:
        return list(range(1, len(classes)))
    ids = {name.casefold(): class_id for class_id, name in enumerate(classes) if class_id}
    for name in class_order:
        if name.casefold() not in ids:
            raise UserError(
                f"data.class_order: '{name}' is not an instrument class. "
                f"{suggest(name, classes[1:])}"
            )
    order = [ids[name.casefold()] for name in class_order]
    repeated = {classes[class_id] for class_id in order if order.count(class_id) > 1}
    if repeated:
        raise UserError(f"data.class_order lists {', '.join(sorted(repeated))} more than once.")
    return order
