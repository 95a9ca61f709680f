"""The memory of the replay control: full frames, with the labels known when they were stored."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

import numpy as np
import torch

from surg.continual.protocol import Step
from surg.data.store.dataset import IGNORE
from surg.data.store.frames import Frames, Pixels
from surg.errors import UserError
from surg.rebalance.compose import Backgrounds
from surg.rebalance.memory import rows_by_class

# Takes a step's number and a frame's row, and returns the predicted class id of each pixel.
PseudoLabeller = Callable[[int, int], Pixels]


def collect_frames(
    frames: Frames,
    steps: Sequence[Step],
    budget: int,
    seed: int,
    pseudo_labeller: PseudoLabeller | None = None,
) -> Backgrounds:
    """Collect as many frames as fit in `budget` bytes, divided evenly among the classes.

    Labels do not count towards the budget. A frame keeps only the labels of the steps that
    collected it, and `pseudo_labeller` fills in the other classes.
    """
    height, width = frames.size
    capacity = budget // (3 * height * width)
    steps_by_row = _select_frames(frames, steps, capacity, seed)
    rows = np.array(list(steps_by_row))
    images = frames.images(rows)
    labels = frames.masks(rows)

    known_classes = []  # for each frame
    for index, (row, step_numbers) in enumerate(steps_by_row.items()):
        unlabelled = frames.unlabelled[frames.video[row]]
        step_classes = [class_id for number in step_numbers for class_id in steps[number].new]
        known = [class_id for class_id in step_classes if not unlabelled[class_id]]
        labels[index][~np.isin(labels[index], [*known, IGNORE])] = 0
        known_classes.append(known)

    # Sample every class equally often, going by the true labels alone.
    instruments = steps[-1].channels[1:]
    present = np.stack([(labels == class_id).any((1, 2)) for class_id in instruments], 1)
    weights = (present / present.sum(0)).mean(1)  # `present` is frames × instruments

    if pseudo_labeller is not None:
        last_steps = [max(step_numbers) for step_numbers in steps_by_row.values()]
        # Step by step, so that each model is loaded once.
        for index in np.argsort(last_steps).tolist():
            predicted = pseudo_labeller(last_steps[index], int(rows[index]))
            unknown = (labels[index] == 0) & ~np.isin(predicted, known_classes[index])
            labels[index][unknown] = predicted[unknown]
    return Backgrounds(
        torch.from_numpy(images), torch.from_numpy(labels), torch.from_numpy(weights)
    )


def _select_frames(
    frames: Frames, steps: Sequence[Step], capacity: int, seed: int
) -> dict[int, set[int]]:
    """Select up to `capacity` rows, and return for each the numbers of the steps that chose it.

    The classes take turns, so a class that runs out of frames leaves its room to the others.
    """
    by_class = rows_by_class(frames, steps, seed)
    step_of_class = {class_id: number for number, step in enumerate(steps) for class_id in step.new}
    steps_by_row: dict[int, set[int]] = {}
    for turn, rows in enumerate(zip_longest(*by_class.values())):
        for class_id, row in zip(by_class, rows, strict=True):
            if row is None:
                continue
            if row in steps_by_row or len(steps_by_row) < capacity:
                steps_by_row.setdefault(int(row), set()).add(step_of_class[class_id])
            elif turn == 0:
                raise UserError(
                    f"Replay has room for {capacity} frames, which leaves none for "
                    f"'{frames.classes[class_id]}'. Raise inpaint.count, which sets its budget."
                )
            else:
                return steps_by_row
    return steps_by_row
