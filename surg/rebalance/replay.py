"""The replay control's memory: whole frames, with the labels visible when they were collected."""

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

# A step's number and one of its frames → the class id that a model sees in each pixel.
PseudoLabeller = Callable[[int, Pixels], Pixels]


def collect_frames(
    frames: Frames,
    steps: Sequence[Step],
    budget: int,
    seed: int,
    guess: PseudoLabeller | None = None,
) -> Backgrounds:
    """As many frames as fit `budget` bytes, shared evenly by the classes. Labels are not charged.

    `guess` fills in the classes that no step labelled in a frame.
    """
    collected_at = _share_out(frames, steps, budget // (3 * frames.size[0] * frames.size[1]), seed)
    rows = np.array(list(collected_at))
    images, labels = frames.images(rows), frames.masks(rows)
    known = [
        [kind for number in numbers for kind in steps[number].new if not unlabelled[kind]]
        for numbers, unlabelled in zip(
            collected_at.values(), frames.unlabelled[frames.video[rows]], strict=True
        )
    ]
    for label, visible in zip(labels, known, strict=True):
        label[~np.isin(label, [*visible, IGNORE])] = 0
    shown = np.stack([(labels == class_id).any((1, 2)) for class_id in steps[-1].channels[1:]], 1)
    if guess is not None:
        last_steps = [max(numbers) for numbers in collected_at.values()]
        for at in np.argsort(last_steps):  # step by step, so that each model is loaded once
            guessed = guess(last_steps[at], images[at])
            unknown = (labels[at] == 0) & ~np.isin(guessed, known[at])
            labels[at][unknown] = guessed[unknown]
    weights = (shown / shown.sum(0)).mean(1)
    return Backgrounds(*(torch.from_numpy(part) for part in (images, labels, weights)))


def _share_out(
    frames: Frames, steps: Sequence[Step], capacity: int, seed: int
) -> dict[int, set[int]]:
    """Row → the steps that collected it. Classes take turns, so one that runs out wastes none."""
    by_class = rows_by_class(frames, steps, seed)
    step_of = {class_id: number for number, step in enumerate(steps) for class_id in step.new}
    collected_at: dict[int, set[int]] = {}
    for turn, rows in enumerate(zip_longest(*by_class.values())):
        for class_id, row in zip(by_class, rows, strict=True):
            if row is None:
                continue
            if row in collected_at or len(collected_at) < capacity:
                collected_at.setdefault(int(row), set()).add(step_of[class_id])
            elif turn == 0:
                raise UserError(
                    f"Replay has room for {capacity} frames, which leaves none for "
                    f"'{frames.classes[class_id]}'. Raise inpaint.count, which sets its budget."
                )
            else:
                return collected_at
    return collected_at
