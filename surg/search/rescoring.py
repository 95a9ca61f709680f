"""Scores a finished trial again, on another split or after an earlier stage."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from surg.data.store.catalog import dataset_by_id
from surg.engine.dotted_keys import Values
from surg.engine.stage import Node
from surg.errors import UserError
from surg.pipeline.runner import Runner
from surg.recipes.decode import Decode
from surg.recipes.evaluate import POSTPROCESS
from surg.search.definition import Definition
from surg.search.trial import Trial

Split = Literal["val", "test"]


def check_has_test_frames(definition: Definition, configurations: Iterable[Values]) -> None:
    """Raise UserError if a dataset has no test frames, which would only show after training."""
    dataset = definition.dataset()
    for params in configurations:
        for node in definition.plan(params, dataset, None):
            stage = node.stage
            if not isinstance(stage, Decode):
                continue
            if "test" not in dataset_by_id(stage.dataset.location).splits(stage.fold):
                cross_data = definition.trial_values(params).get("evaluate.cross_data")
                name = definition.dataset_name if node.name == "data" else cross_data
                raise UserError(f"'{name}' has no test frames. Give --split val.")


def score_trial(
    definition: Definition, trial: Trial, split: Split, runner: Runner, after: str | None = None
) -> dict[str, float]:
    """Return a trial's metrics on a split. With `after`, they are those of that stage's model."""
    if trial.state != "COMPLETE" or (split == "val" and after is None):
        return trial.outcome.metrics

    def redirect(node: Node) -> Node:
        if "split" in type(node.stage).model_fields:
            node = replace(node, stage=node.stage.model_copy(update={"split": split}))
        if after and node.name == "evaluate":
            # The post-processing was chosen for the final model, and for its classes.
            parents = {role: name for role, name in node.parents.items() if role != POSTPROCESS}
            node = replace(node, parents=parents | {"model": after, "head": after})
        return node

    plan = definition.plan(trial.params, definition.dataset(), trial.outcome.precision)
    entries = runner.run([redirect(node) for node in plan]).entries
    return definition.recipe(trial.params).metrics(entries)
