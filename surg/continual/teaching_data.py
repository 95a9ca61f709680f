"""Builds the dataset for teaching: new frames to train on, and frames that measure forgetting.

The new frames show old instruments without labelling them. Scoring those pixels as background
would reward a model for forgetting.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from surg.data.checks.findings import counted, examples
from surg.data.checks.leaks import rows_seen_in_training
from surg.data.names import name_key
from surg.data.store.catalog import commit_draft, open_draft
from surg.data.store.dataset import HELD_OUT_SPLITS, IGNORE, SPLITS, Dataset
from surg.data.store.draft import Draft, FrameRecord
from surg.data.store.run_length import RunLengthMask
from surg.errors import UserError
from surg.progress import ReportProgress


@dataclass
class _InputDataset:
    """One of the datasets that are joined, and how its classes map to the new model's."""

    name: str
    dataset: Dataset
    splits: Sequence[str]  # the splits that go into the joined dataset
    model_ids: dict[int, int] = field(default_factory=dict)  # by its own id, for classes in masks

    def own_ids_present(self, split: str | None = None) -> list[int]:
        """Return the dataset's ids of the classes in its masks. A listed class may be in none."""
        pixels = self.dataset.class_pixels()  # (frames, classes)
        if split:
            pixels = pixels[np.array(self.dataset.splits()) == split]
        return [int(own_id) for own_id in np.flatnonzero(pixels.sum(0)) if own_id != 0]

    def validated_ids(self) -> set[int]:
        """Return the model's ids of the classes in the validation masks."""
        own_ids = self.own_ids_present("val")
        return {self.model_ids[own_id] for own_id in own_ids if own_id in self.model_ids}

    def unlabelled_ids(self, source: str, class_ids: Sequence[int]) -> list[int]:
        """Return those of the model's `class_ids` that a source's masks do not label."""
        marked_unlabelled = self.dataset.unlabelled.get(source, [])
        labelled = {
            model_id
            for own_id, model_id in self.model_ids.items()
            if self.dataset.classes[own_id] not in marked_unlabelled
        }
        return [class_id for class_id in class_ids if class_id not in labelled]

    def included_rows(self) -> list[tuple[int, str]]:
        """Return the row and split of each frame that goes into the joined dataset."""
        splits = self.dataset.splits()
        return [(row, split) for row, split in enumerate(splits) if split in self.splits]


class TeachingData:
    """Joins the new frames and the evaluation frames into one dataset, matching classes by name.

    Args:
        parent: The segmenter of the model that is being taught.
        data: The name and dataset of the new frames.
        evaluation: The name and dataset of frames that label the old classes, if there are any.
    """

    def __init__(
        self, parent: Any, data: tuple[str, Dataset], evaluation: tuple[str, Dataset] | None
    ) -> None:
        self._parent = parent
        self._new_data = _InputDataset(*data, SPLITS)
        self._evaluation = _InputDataset(*evaluation, HELD_OUT_SPLITS) if evaluation else None
        self._inputs = [self._new_data, self._evaluation] if self._evaluation else [self._new_data]
        self.classes: list[str] = list(parent.classes)
        self.known: list[int] = parent.class_ids[1:]
        self.new = self._add_new_classes()
        self._match_classes()
        # Frames that label every class give the best scores, so then only they are scored.
        if self._evaluation and self._evaluation.validated_ids() >= set(self.new):
            self._new_data.splits = ["train"]
        # Old classes that nothing labels are scored against the parent's predictions.
        self._pseudo_labelled: list[int] = []
        if not evaluation:
            self._pseudo_labelled = sorted(set(self.known) - self._new_data.validated_ids())
        self._check_validation_labels()

    def _add_new_classes(self) -> list[int]:
        """Return the ids of the training frames' classes that the parent has not learned.

        Those that the parent does not even list are appended to `classes`.
        """
        data = self._new_data
        new_ids = []
        for own_id in data.own_ids_present("train"):
            name = data.dataset.classes[own_id]
            if name_key(name) not in map(name_key, self.classes):
                self.classes.append(name)
            class_id = [name_key(listed) for listed in self.classes].index(name_key(name))
            if class_id != 0 and class_id not in self.known:
                new_ids.append(class_id)
        if not new_ids:
            raise UserError(
                f"The training frames of '{data.name}' label no instrument that is new to the "
                f"model, which knows {self._names(self.known)}. Give --data that labels another."
            )
        if len(self.classes) > IGNORE:
            raise UserError(f"A model has at most {IGNORE} classes, background included.")
        return new_ids

    def _match_classes(self) -> None:
        ids_by_name = {name_key(self.classes[i]): i for i in self.known + self.new}
        for data in self._inputs:
            for own_id in data.own_ids_present():
                key = name_key(data.dataset.classes[own_id])
                if key in ids_by_name:
                    data.model_ids[own_id] = ids_by_name[key]

    def _unvalidated(self, class_ids: Sequence[int]) -> list[int]:
        """Return those of `class_ids` that no validation frame of the joined dataset labels."""
        validated: set[int] = set()
        for data in self._inputs:
            if "val" in data.splits:
                validated |= data.validated_ids()
        return [class_id for class_id in class_ids if class_id not in validated]

    def _check_validation_labels(self) -> None:
        if self._evaluation and self._evaluation.validated_ids().isdisjoint(self.known):
            raise UserError(
                f"No validation frame of '{self._evaluation.name}' labels any of "
                f"{self._names(self.known)}, so forgetting would not show. Give --eval-data whose "
                "val split labels them under these names, or leave the option out."
            )
        if unvalidated := self._unvalidated(self.new):
            raise UserError(
                f"No validation frame labels {self._names(unvalidated)}. Import "
                f"'{self._new_data.name}' again with a val video that shows it."
            )

    def _names(self, class_ids: Sequence[int]) -> str:
        return ", ".join(self.classes[class_id] for class_id in class_ids)

    def store(self, name: str, report: ReportProgress) -> Dataset:
        """Write the joined dataset under this name, and return it."""
        frames = [(data, *frame) for data in self._inputs for frame in data.included_rows()]
        splits = [split for _, _, split in frames]
        records, unlabelled = [], {}
        with open_draft(self.classes) as draft:
            for data, row, split in frames:
                record, unlabelled_ids = self._add_frame(draft, data, row, split)
                records.append(record)
                if unlabelled_ids:
                    unlabelled[record.source] = [self.classes[i] for i in unlabelled_ids]
                report("Joining the data", len(records), len(frames))
            notes = self._scoring_notes() + self._check_leaks(records, splits)
            dataset_id = draft.finish(records, splits, unlabelled=unlabelled, notes=notes)
            return commit_draft(name, draft, dataset_id)

    def _add_frame(
        self, draft: Draft, data: _InputDataset, row: int, split: str
    ) -> tuple[FrameRecord, list[int]]:
        """Store a frame. Return its record, and the classes that its mask does not label."""
        index = data.dataset.index
        own_source = index["source"][row].as_py()
        source = f"{data.name}: {own_source}"
        unlabelled_ids = data.unlabelled_ids(own_source, self.known + self.new)

        to_model_id = np.zeros(IGNORE + 1, np.uint8)
        to_model_id[list(data.model_ids)] = list(data.model_ids.values())
        to_model_id[IGNORE] = IGNORE
        image = np.asarray(data.dataset.image(row))  # (H, W, 3)
        mask = to_model_id[np.asarray(data.dataset.mask(row))]  # (H, W)
        if self._pseudo_labelled and split in HELD_OUT_SPLITS:
            (predicted,) = self._parent.segment([image])  # (H, W)
            use_prediction = (mask == 0) & np.isin(predicted, self._pseudo_labelled)
            mask = np.where(use_prediction, predicted, mask)
            unlabelled_ids = [i for i in unlabelled_ids if i not in self._pseudo_labelled]
            source += ", with the parent's labels"

        encoded, corner = data.dataset.encoded(row)
        record = draft.add(
            name=index["name"][row].as_py(),
            video=index["video"][row].as_py(),
            source=source,
            encoded=encoded,
            pixels=image,
            mask=RunLengthMask.of(mask),
            corner=corner,
        )
        return record, unlabelled_ids

    def _scoring_notes(self) -> list[str]:
        """Return notes that say how the old classes are scored."""
        if self._pseudo_labelled:
            return [
                f"The scores of {self._names(self._pseudo_labelled)} are agreement with the parent "
                "model, whose predictions stand in for their labels. They do not measure accuracy."
            ]
        scored_on = (self._evaluation or self._new_data).name
        notes = [f"The old instruments are scored on '{scored_on}'."]
        if unvalidated := self._unvalidated(self.known):
            notes.append(
                f"No validation frame labels {self._names(unvalidated)}, "
                "so forgetting it would not show."
            )
        return notes

    def _check_leaks(self, records: list[FrameRecord], splits: list[str]) -> list[str]:
        """Return a note if training and scoring share video names.

        The two datasets were split separately, so one may hold out what the other trains on.

        Raises:
            UserError: A training frame is also a validation or test frame.
        """
        if self._evaluation is None:
            return []
        digests = []
        for record, split in zip(records, splits, strict=True):
            # Blank frames are identical in any two datasets, and show no instrument to learn.
            is_harmless = split == "train" and not record.class_pixels[1:].any()
            digests.append(None if is_harmless else record.image_digest)
        if leaked := [records[row].name for row in rows_seen_in_training(digests, splits)]:
            raise UserError(
                f"'{self._new_data.name}' trains on {counted(len(leaked), 'frame')} that would "
                f"also score the model ({examples(leaked)}). Import it again without the "
                f"validation and test videos of '{self._evaluation.name}'."
            )
        videos = [record.video for record in records]
        if shared := {videos[row] for row in rows_seen_in_training(videos, splits)}:
            return [
                f"Training and scoring share {counted(len(shared), 'video name')}. "
                "If those are the same operations, the scores are too high."
            ]
        return []
