"""What the EndoVis layouts share: types, published splits, and telling the year."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from surg.data.checks.duplicates import unique_files
from surg.data.checks.mask_values import Legend
from surg.data.findings import Findings
from surg.data.readers.classes import BACKGROUND
from surg.data.readers.files import FileLocator, Tree
from surg.data.readers.masks import LayeredMask, Mask, MaskFile
from surg.data.source import CropBox, DataSource, Importer, Options, Sample, pair_with_masks
from surg.data.splits.stated import split_named

_FIRST = (BACKGROUND, "Bipolar Forceps", "Prograsp Forceps", "Large Needle Driver")
_ONLY_2017 = ("Vessel Sealer", "Grasping Retractor")
_SCISSORS = "Monopolar Curved Scissors"
_ONLY_2018 = ("Ultrasound Probe", "Suction Instrument", "Clip Applier")
TYPES = {
    2017: (*_FIRST, *_ONLY_2017, _SCISSORS, "Other"),
    2018: (*_FIRST, _SCISSORS, *_ONLY_2018),
}
JOINT_TYPES = (*_FIRST, *_ONLY_2017, _SCISSORS, *_ONLY_2018)

SEQUENCES = {2017: set(range(1, 11)), 2018: set(range(1, 17)) - {8}}
FOLDS_2017 = ({1, 3}, {2, 5}, {4, 8}, {6, 7})
FIRST_TEST_FRAME_2017 = 225
HELD_OUT_2018 = {2, 5, 9, 15}
VIDEOS_2018 = [f"seq{sequence}" for sequence in sorted(SEQUENCES[2018])]

# A date, such as 2018-11-05, says when the folder was made.
YEAR_IN_NAME = re.compile(
    r"(?:endo.?vis\D*(?:20)?|^20(?!\d\d[\W_]\d))(17|18)(?!\d)(?!.*(?:17|18))", re.I
)


class Shot(NamedTuple):
    """One frame of one year's challenge."""

    sequence: int
    frame: int
    official_test: bool = False


def shot_2017(sequence: int, frame: int, in_test_folder: bool = False) -> Shot:
    return Shot(sequence, frame, in_test_folder or sequence > 8 or frame >= FIRST_TEST_FRAME_2017)


def types_of(year: int, options: Options) -> tuple[str, ...]:
    return JOINT_TYPES if options.joint_ids else TYPES[year]


def type_legend(year: int, options: Options, scale: int = 1) -> Legend:
    count = len(types_of(year, options))
    return Legend(
        {scale * number: number for number in range(count)},
        f"EndoVis {year}'s types are 0 to {count - 1}"
        + (f", times {scale}." if scale > 1 else ". See also --year and --joint-ids."),
    )


def source_2017(
    frames: Iterable[tuple[Shot, Path, Mask]],
    findings: Findings,
    classes: tuple[str, ...] = TYPES[2017],
    crop: CropBox | None = None,
) -> DataSource:
    folds = {sequence: fold for fold, members in enumerate(FOLDS_2017) for sequence in members}
    samples = [
        Sample(
            name=f"seq{shot.sequence}/{'test/' * shot.official_test}frame{shot.frame:03}",
            video=f"seq{shot.sequence}",
            image=image,
            mask=mask,
            crop=crop,
            split="test" if shot.official_test else None,
            fold=None if shot.official_test else folds.get(shot.sequence),
            official_test=shot.official_test,
        )
        for shot, image, mask in frames
    ]
    tested = {sample.video for sample in samples if sample.official_test}
    if tested & {sample.video for sample in samples if not sample.official_test}:
        findings.note(
            "EndoVis 2017's official test frames continue its training videos, as published, so "
            "they are not independent of training. For independent test videos, set data.fold."
        )
    elif samples and not tested:
        findings.note("EndoVis 2017 has no official test masks here, so a fold stands in for them.")
    return DataSource(
        name="endovis2017",
        classes=classes,
        samples=samples,
        fold_count=len(FOLDS_2017),
        published_videos=[f"seq{sequence}" for sequence in sorted(folds)],
    )


def sample_2018(shot: Shot, image: Path, mask: Mask, held_out: bool = False) -> Sample:
    # The official test sequences reuse the names of training sequences.
    video = f"{'test_' * shot.official_test}seq{shot.sequence}"
    held_out = held_out or shot.official_test or shot.sequence in HELD_OUT_2018
    return Sample(
        name=f"{video}/frame{shot.frame:03}",
        video=video,
        image=image,
        mask=mask,
        split="test" if held_out else "train",
    )


class Typed(NamedTuple):
    """A file of a preprocessed layout."""

    path: Path
    kind: str  # images, annotations or binary_annotations
    part: str  # the folder that holds those, such as fold0 or val
    sequence: int
    frame: int
    type_id: int | None  # of a binary mask

    @classmethod
    def of(cls, path: Path, match: re.Match[str]) -> "Typed":
        kind = match["kind"].lower()
        return cls(
            path,
            {"image": "images", "label": "annotations"}.get(kind, kind),
            match["part"],
            int(match["sequence"]),
            int(match["frame"]),
            int(match["type"]) if match["type"] else None,
        )


def year_named(file: Typed) -> int | None:
    """Pixels cannot tell the year, so the nearest folder with a telling name does."""
    for folder in reversed(file.path.parts[:-1]):
        if folder.lower() == "isinet_train_val":
            return 2018
        if match := YEAR_IN_NAME.search(folder):
            both = "17" in folder and "18" in folder
            return None if both else 2000 + int(match[1])
    if re.fullmatch(r"(?i)fold[0-3]", file.part):
        return 2017 if file.sequence in FOLDS_2017[int(file.part[-1])] else None
    return 2017 if re.fullmatch(r"(?i)val\d+", file.part) else None


def by_year(
    tree: Tree, files: Iterable[Typed], options: Options, findings: Findings
) -> dict[int, list[Typed]]:
    years: dict[int, list[Typed]] = {2017: [], 2018: []}
    unnamed: list[Typed] = []
    named = {file: year_named(file) for file in files}
    # --year is for the files that need it. Where none does, it corrects the names.
    needed = None in named.values()
    for file, told in named.items():
        year = (told or options.year) if needed else (options.year or told)
        (years[year] if year else unnamed).append(file)
    sequences = {file.sequence for file in unnamed}
    if len(fitting := [year for year in years if sequences <= SEQUENCES[year]]) == 1:
        years[fitting[0]] += unnamed
    elif unnamed:
        findings.problem(
            next(root for root in tree.roots if unnamed[0].path.is_relative_to(root)),
            "does not tell whether it is EndoVis 2017 or 2018, whose ids 4 to 7 mean different "
            "instruments. Give --year 2017 or --year 2018.",
        )
    for year, dated in years.items():
        for sequence in {file.sequence for file in dated} - SEQUENCES[year]:
            findings.problem(
                next(file.path for file in dated if file.sequence == sequence),
                f"is taken for EndoVis {year}, which has no sequence {sequence}. Check --year.",
            )
    return {year: dated for year, dated in years.items() if dated}


def _shot(file: Typed, year: int) -> Shot:
    if year == 2018:
        return Shot(file.sequence, file.frame, split_named(file.part) == "test")
    return shot_2017(file.sequence, file.frame, bool(re.fullmatch(r"(?i)val\d+|test", file.part)))


def typed_files(
    files: list[Typed], year: int, options: Options, findings: Findings
) -> tuple[dict[Shot, Path], dict[Shot, Mask]]:
    """Images and masks. A frame's binary masks serve where it has no mask of type ids."""

    def of_kind(kind: str) -> dict[Shot, Path]:
        return unique_files(((_shot(f, year), f.path) for f in files if f.kind == kind), findings)

    legend = type_legend(year, options)
    masks: dict[Shot, Mask] = {
        shot: MaskFile(path, legend) for shot, path in of_kind("annotations").items()
    }
    binary_legends: Mapping[int | None, Legend] = {
        number: Legend({0: 0, 1: number, 255: number}, "A binary mask holds 0 and 255.")
        for number in range(len(types_of(year, options)))
    }
    layers: dict[Shot, list[MaskFile]] = {}
    for file in sorted(files, key=lambda file: file.type_id or 0):
        if file.kind != "binary_annotations" or _shot(file, year) in masks:
            continue
        if file.type_id in binary_legends:
            layer = MaskFile(file.path, binary_legends[file.type_id])
            layers.setdefault(_shot(file, year), []).append(layer)
        else:
            findings.problem(file.path, f"is not named for a known type. {legend.advice}")
    return of_kind("images"), masks | {shot: LayeredMask(each) for shot, each in layers.items()}


def find_typed(tree: Tree, *endings: str) -> Iterator[Typed]:
    return (Typed.of(*found) for ending in endings for found in tree.find(ending))


def holds_typed(tree: Tree, ending: str) -> bool:
    """Users' own files may have such names too, but then they come with their own classes."""
    own = FileLocator().find(tree.root, "classes.csv")
    masks = (file for file in find_typed(tree, ending) if file.kind != "images")
    return any(not own or year_named(file) for file in masks)


def preprocessed_importer(name: str, ending: str) -> Importer:
    """For a layout whose pattern has the groups part, kind, sequence, frame and type."""
    return Importer(
        name=name,
        recognises=partial(holds_typed, ending=ending),
        read=partial(_read_preprocessed, ending),
    )


def _read_preprocessed(
    ending: str, tree: Tree, options: Options, findings: Findings
) -> list[DataSource]:
    years = by_year(tree, find_typed(tree, ending), options, findings)
    return [typed_source(files, year, {}, options, findings) for year, files in years.items()]


def typed_source(
    files: list[Typed], year: int, originals: dict[Shot, Path], options: Options, findings: Findings
) -> DataSource:
    """One year's files. The download's own frames, if given, take the place of their copies."""
    copies, masks = typed_files(files, year, options, findings)
    frames, classes = pair_with_masks(copies | originals, masks, findings), types_of(year, options)
    if year == 2017:
        return source_2017(frames, findings, classes)
    in_val = {_shot(file, year) for file in files if split_named(file.part) == "val"}
    samples = [sample_2018(shot, image, mask, shot in in_val) for shot, image, mask in frames]
    return DataSource(
        name="endovis2018", classes=classes, samples=samples, published_videos=VIDEOS_2018
    )
