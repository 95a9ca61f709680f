"""Facts that all EndoVis layouts share: instrument types, sequences and published splits."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from surg.data.checks.findings import Findings
from surg.data.checks.mask_values import Legend
from surg.data.readers.classes import BACKGROUND
from surg.data.readers.masks import Mask
from surg.data.source import CropBox, DataSource, Sample

_SAME_IN_BOTH = (BACKGROUND, "Bipolar Forceps", "Prograsp Forceps", "Large Needle Driver")
_ONLY_2017 = ("Vessel Sealer", "Grasping Retractor")
_SCISSORS = "Monopolar Curved Scissors"
_ONLY_2018 = ("Ultrasound Probe", "Suction Instrument", "Clip Applier")
# Each year's instrument types, in id order.
TYPES = {
    2017: (*_SAME_IN_BOTH, *_ONLY_2017, _SCISSORS, "Other"),
    2018: (*_SAME_IN_BOTH, _SCISSORS, *_ONLY_2018),
}
JOINT_TYPES = (*_SAME_IN_BOTH, *_ONLY_2017, _SCISSORS, *_ONLY_2018)  # for --joint-ids

SEQUENCES = {2017: set(range(1, 11)), 2018: set(range(1, 17)) - {8}}
FOLDS_2017 = ({1, 3}, {2, 5}, {4, 8}, {6, 7})
LAST_TRAINING_SEQUENCE_2017 = 8
FIRST_TEST_FRAME_2017 = 225
HELD_OUT_2018 = {2, 5, 9, 15}
VIDEOS_2018 = [f"seq{sequence}" for sequence in sorted(SEQUENCES[2018])]


class FrameId(NamedTuple):
    """Identifies a frame within one year's challenge."""

    sequence: int
    frame: int
    official_test: bool = False


def frame_id_2017(sequence: int, frame: int, in_test_folder: bool = False) -> FrameId:
    is_test_number = sequence > LAST_TRAINING_SEQUENCE_2017 or frame >= FIRST_TEST_FRAME_2017
    return FrameId(sequence, frame, in_test_folder or is_test_number)


def instrument_types(year: int, joint_ids: bool) -> tuple[str, ...]:
    return JOINT_TYPES if joint_ids else TYPES[year]


def type_legend(year: int, *, joint_ids: bool = False, scale: int = 1) -> Legend:
    """Return the legend of masks whose values are type ids times `scale`."""
    count = len(instrument_types(year, joint_ids))
    ending = f", times {scale}." if scale > 1 else ". See also --year and --joint-ids."
    return Legend(
        {scale * type_id: type_id for type_id in range(count)},
        f"EndoVis {year}'s types are 0 to {count - 1}{ending}",
    )


def source_2017(
    frames: Iterable[tuple[FrameId, Path, Mask]],
    findings: Findings,
    classes: tuple[str, ...] = TYPES[2017],
    crop: CropBox | None = None,
) -> DataSource:
    """Return these frames as a source, with the published test split and folds of 2017."""
    folds = {sequence: fold for fold, sequences in enumerate(FOLDS_2017) for sequence in sequences}
    samples = []
    for (sequence, frame, official_test), image, mask in frames:
        folder = f"seq{sequence}/test" if official_test else f"seq{sequence}"
        sample = Sample(
            name=f"{folder}/frame{frame:03}",
            video=f"seq{sequence}",
            image=image,
            mask=mask,
            crop=crop,
            split="test" if official_test else None,
            fold=None if official_test else folds.get(sequence),
            official_test=official_test,
        )
        samples.append(sample)
    test_videos = {sample.video for sample in samples if sample.official_test}
    training_videos = {sample.video for sample in samples if not sample.official_test}
    if test_videos & training_videos:
        findings.note(
            "EndoVis 2017's official test frames continue its training videos, as published, so "
            "they are not independent of training. For independent test videos, set data.fold."
        )
    elif samples and not test_videos:
        findings.note("EndoVis 2017 has no official test masks here, so a fold stands in for them.")
    return DataSource(
        name="endovis2017",
        classes=classes,
        samples=samples,
        fold_count=len(FOLDS_2017),
        published_videos=[f"seq{sequence}" for sequence in sorted(folds)],
    )


def sample_2018(frame_id: FrameId, image: Path, mask: Mask, held_out: bool = False) -> Sample:
    """Return a frame of 2018 in its published split, or in the test split if it is `held_out`."""
    sequence, frame, official_test = frame_id
    # The official test sequences reuse the numbers of training sequences.
    video = f"test_seq{sequence}" if official_test else f"seq{sequence}"
    is_test = held_out or official_test or sequence in HELD_OUT_2018
    return Sample(
        name=f"{video}/frame{frame:03}",
        video=video,
        image=image,
        mask=mask,
        split="test" if is_test else "train",
    )
