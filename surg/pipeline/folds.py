"""The `fold` stage, which makes any plan train and validate on one fold of a cross-validation.

It only reassigns frames, so all folds share the decoded frames and a frozen encoder's features.
"""

import json
from dataclasses import replace

from surg.data.splits.cross_validation import check_fold_count, splits_in_fold
from surg.data.store.catalog import dataset_by_id
from surg.data.store.dataset import Dataset
from surg.engine.stage import Plan
from surg.pipeline.stage import Node, Stage, StageJob
from surg.settings import ExternalInput

FOLD = "fold"  # the node's name, and its role as a parent
SPLITS_FILE = "splits.json"  # each frame's split


class Fold(Stage):
    """Validates on one part of the train and validation videos, and trains on the rest."""

    version = 1
    light = True

    dataset: ExternalInput
    stored_fold: int | None  # `data.fold`, which decides the test videos
    index: int
    count: int

    def run(self, job: StageJob) -> None:
        dataset = dataset_by_id(self.dataset.location)
        splits = splits_in_fold(dataset, dataset.splits(self.stored_fold), self.index, self.count)
        (job.folder / SPLITS_FILE).write_text(json.dumps(splits), "utf-8")


def with_fold(plan: Plan, dataset: Dataset, index: int, count: int) -> Plan:
    """Return the plan with a `fold` stage, as a parent of each node that reads the splits."""
    data, *later = plan
    stored_fold = getattr(data.stage, "fold", None)
    check_fold_count(dataset, dataset.splits(stored_fold), count)
    source = ExternalInput(digest=dataset.digest, location=dataset.id)
    fold = Fold(dataset=source, stored_fold=stored_fold, index=index, count=count)
    nodes = [data, Node(FOLD, fold)]
    for node in later:
        assert isinstance(node.stage, Stage)
        if shared_stage := node.stage.for_all_folds():
            node = replace(node, stage=shared_stage)
        elif node.parents.get("data") == "data":
            node = replace(node, parents=node.parents | {FOLD: FOLD})
        nodes.append(node)
    return nodes
