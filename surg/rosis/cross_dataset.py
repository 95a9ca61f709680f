"""Preparing to score a model on another dataset: matching classes, and checking for leaks."""

from collections.abc import Sequence
from typing import NamedTuple

from surg.data.checks.findings import counted, examples
from surg.data.checks.leaks import find_leaked_frames
from surg.data.names import name_key
from surg.data.store.dataset import Dataset
from surg.errors import UserError
from surg.rosis.prompts import PromptSet


class MatchedClasses(NamedTuple):
    names: list[str]  # the class names to build the other dataset's prompts from
    shared_ids: tuple[int, ...]  # its ids of the classes that the model was trained on


def match_classes(
    prompt_set: PromptSet,
    trained_names: Sequence[str],
    other_name: str,
    other_classes: Sequence[str],
    class_ids: Sequence[int],
) -> MatchedClasses:
    """Match the other dataset's prompted classes (`class_ids`) to the trained ones, by prompt name.

    A matched class takes its name in the training data, so it gets the prompts that were trained.

    Raises:
        UserError: No class but the background matches, or two classes have the same prompt.
    """
    trained_by_key = {name_key(prompt_set.prompt_name(name)): name for name in trained_names}
    other_names = [other_classes[class_id] for class_id in class_ids]
    names, shared_ids = [], []
    for class_id, name in zip(class_ids, other_names, strict=True):
        trained_name = trained_by_key.get(name_key(prompt_set.prompt_name(name)))
        names.append(trained_name or name)
        if trained_name:
            shared_ids.append(class_id)
    if not any(class_id > 0 for class_id in shared_ids):
        raise UserError(
            f"evaluate.cross_data: '{other_name}' shares no class name with the training data. "
            "Give matching classes one name in a prompt file."
        )
    prompt_set.class_prompts(other_names, "name")  # raises if two have the same prompt
    return MatchedClasses(names, tuple(shared_ids))


def check_held_out(
    trained: Dataset, trained_fold: int | None, other_name: str, other: Dataset, fold: int | None
) -> None:
    """Raise UserError if the other dataset lacks the fold, or holds out frames that are trained on.

    Its test frames count too, since `surg reproduce` scores them with the same plan.
    """
    if fold is not None and fold >= other.fold_count:
        raise UserError(
            f"evaluate.cross_fold is {fold}, but '{other_name}' has "
            f"{counted(other.fold_count, 'fold')}. They are numbered from 0."
        )
    if leaked := find_leaked_frames(trained, trained_fold, other, fold):
        raise UserError(
            f"evaluate.cross_data: the model would train on {counted(len(leaked), 'frame')} that "
            f"'{other_name}' holds out ({examples(leaked)}). Choose a dataset of other videos."
        )
