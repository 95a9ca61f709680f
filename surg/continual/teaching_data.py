"""One dataset for teaching: new frames to learn from, and frames on which forgetting shows.

Old instruments are in view in the new frames without being labelled. Scored as background, they
would reward a model for forgetting them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from surg.data.findings import counted, examples
from surg.data.names import word_key
from surg.data.run_length import RunLengthMask
from surg.data.store.catalog import open_draft, publish
from surg.data.store.dataset import IGNORE, SPLITS, Dataset
from surg.data.store.draft import Draft, FrameRecord
from surg.errors import UserError
from surg.progress import ReportProgress

HELD_OUT = ("val", "test")


@dataclass
class _Part:
    """A dataset, seen in the class ids of the taught model."""

    name: str
    dataset: Dataset
    splits: Sequence[str]  # those that are taken
    ids: dict[int, int] = field(default_factory=dict)  # of the classes that its masks really mark

    def marked(self, split: str | None = None) -> list[int]:
        """Its own ids. A class can be listed and yet be in no mask."""
        pixels = self.dataset.class_pixels()
        if split:
            pixels = pixels[np.array(self.dataset.splits()) == split]
        return [int(class_id) for class_id in np.flatnonzero(pixels.sum(0)) if class_id]

    def shows(self, split: str) -> set[int]:
        return {self.ids[own] for own in self.marked(split) if own in self.ids}

    def unlabelled(self, source: str, taught: Sequence[int]) -> list[int]:
        declared = self.dataset.unlabelled.get(source, [])
        labelled = {to for own, to in self.ids.items() if self.dataset.classes[own] not in declared}
        return [class_id for class_id in taught if class_id not in labelled]

    def rows(self) -> Iterator[tuple[int, str]]:
        return ((row, s) for row, s in enumerate(self.dataset.splits()) if s in self.splits)


class TeachingData:
    """`parent` is the parent model's segmenter. Classes are matched by name."""

    def __init__(
        self, parent: Any, data: tuple[str, Dataset], evaluation: tuple[str, Dataset] | None
    ) -> None:
        self._parent, self._new_part = parent, _Part(*data, SPLITS)
        self._evaluation = _Part(*evaluation, HELD_OUT) if evaluation else None
        self._parts = [self._new_part, *filter(None, [self._evaluation])]
        self.classes: list[str] = list(parent.classes)
        self.known: list[int] = parent.class_ids[1:]
        self.new = self._find_new()
        ids = {word_key(self.classes[class_id]): class_id for class_id in self.known + self.new}
        for part in self._parts:
            keys = {own: word_key(part.dataset.classes[own]) for own in part.marked()}
            part.ids = {own: ids[key] for own, key in keys.items() if key in ids}
        if self._evaluation and self._evaluation.shows("val") >= set(self.new):
            self._new_part.splits = ["train"]  # frames with every label judge best
        # The old classes whose truth is the parent's opinion.
        self._guessed = [] if evaluation else sorted(set(self.known) - self._new_part.shows("val"))
        self._check()

    def _find_new(self) -> list[int]:
        part, new = self._new_part, []
        for name in (part.dataset.classes[own] for own in part.marked("train")):
            if word_key(name) not in map(word_key, self.classes):
                self.classes.append(name)
            class_id = list(map(word_key, self.classes)).index(word_key(name))
            new += [class_id] if class_id and class_id not in self.known else []
        if not new:
            raise UserError(
                f"The training frames of '{part.name}' label no instrument that is new to the "
                f"model, which knows {self._names(self.known)}. Give --data that labels another."
            )
        if len(self.classes) > IGNORE:
            raise UserError(f"A model has at most {IGNORE} classes, background included.")
        return new

    def _scored(self) -> set[int]:
        return {n for part in self._parts if "val" in part.splits for n in part.shows("val")}

    def _check(self) -> None:
        if self._evaluation and not self._evaluation.shows("val") & set(self.known):
            raise UserError(
                f"No validation frame of '{self._evaluation.name}' labels any of "
                f"{self._names(self.known)}, so forgetting would not show. Give --eval-data whose "
                "val split labels them under these names, or leave the option out."
            )
        if unscored := [class_id for class_id in self.new if class_id not in self._scored()]:
            raise UserError(
                f"No validation frame labels {self._names(unscored)}. Import "
                f"'{self._new_part.name}' again with a val video that shows it."
            )

    def _names(self, class_ids: Sequence[int]) -> str:
        return ", ".join(self.classes[class_id] for class_id in class_ids)

    def store(self, name: str, report: ReportProgress) -> Dataset:
        frames = [(part, row, split) for part in self._parts for row, split in part.rows()]
        entries, splits, unlabelled = [], [split for *_, split in frames], {}
        with open_draft(self.classes) as draft:
            for part, row, split in frames:
                entry, missing = self._add(draft, part, row, split)
                entries.append(entry)
                if missing:
                    unlabelled[entry.source] = [self.classes[class_id] for class_id in missing]
                report("Joining the data", len(entries), len(frames))
            notes = self._notes() + self._check_apart(entries, splits)
            dataset_id = draft.finish(entries, splits, unlabelled=unlabelled, notes=notes)
            return publish(name, draft, dataset_id)

    def _add(
        self, draft: Draft, part: _Part, row: int, split: str
    ) -> tuple[FrameRecord, list[int]]:
        """Store a frame. Also gives the classes that its mask leaves out."""
        cells = {key: part.dataset.index[key][row].as_py() for key in ("name", "video", "source")}
        table = np.zeros(IGNORE + 1, np.uint8)
        table[[*part.ids, IGNORE]] = [*part.ids.values(), IGNORE]
        image, mask = np.asarray(part.dataset.image(row)), table[np.asarray(part.dataset.mask(row))]
        missing = part.unlabelled(cells["source"], self.known + self.new)
        source = f"{part.name}: {cells['source']}"
        if self._guessed and split in HELD_OUT:
            (guess,) = self._parent.segment([image])
            mask = np.where((mask == 0) & np.isin(guess, self._guessed), guess, mask)
            missing = [class_id for class_id in missing if class_id not in self._guessed]
            source += ", with the parent's labels"
        encoded, corner = part.dataset.encoded(row)
        entry = draft.add(
            **cells | {"source": source},
            encoded=encoded,
            pixels=image,
            mask=RunLengthMask.of(mask),
            corner=corner,
        )
        return entry, missing

    def _notes(self) -> list[str]:
        if self._guessed:
            return [
                f"The scores of {self._names(self._guessed)} are agreement with the parent model, "
                "whose predictions stand in for their labels. They do not measure accuracy."
            ]
        judge = (self._evaluation or self._new_part).name
        notes = [f"The old instruments are scored on '{judge}'."]
        if unscored := [class_id for class_id in self.known if class_id not in self._scored()]:
            notes.append(f"No validation frame labels {self._names(unscored)}: nothing guards it.")
        return notes

    def _check_apart(self, entries: list[FrameRecord], splits: list[str]) -> list[str]:
        """Two imports were split without knowing of each other."""
        if self._evaluation is None:
            return []
        trained = [entry for entry, split in zip(entries, splits, strict=True) if split == "train"]
        held = [entry for entry, split in zip(entries, splits, strict=True) if split != "train"]
        # Blank frames are identical everywhere, and show no instrument.
        digests = {entry.image_digest for entry in trained if entry.class_pixels[1:].any()}
        if leaked := [entry.name for entry in held if entry.image_digest in digests]:
            raise UserError(
                f"'{self._new_part.name}' trains on {counted(len(leaked), 'frame')} that would "
                f"also judge the model ({examples(leaked)}). Import it again without the "
                f"validation and test videos of '{self._evaluation.name}'."
            )
        if shared := {entry.video for entry in trained} & {entry.video for entry in held}:
            return [
                f"Training and scoring share {counted(len(shared), 'video name')}. "
                "If those are the same operations, the scores are too high."
            ]
        return []
