"""An import from start to end: list, check, split, and only then publish."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from surg.data.findings import BadFile, Findings, examples
from surg.data.importers import choose_importers
from surg.data.importing.class_map import merge_classes
from surg.data.importing.decoding import DecodeTask, decode_all
from surg.data.importing.notes import review
from surg.data.names import fold_case, natural_key
from surg.data.phantom import NAME as PHANTOM
from surg.data.source import DataSource, Options, Sample
from surg.data.splits.draw import Video, draw_splits
from surg.data.store.catalog import open_draft, publish
from surg.data.store.dataset import Dataset
from surg.data.store.draft import FrameRecord
from surg.errors import UserError, suggest
from surg.home import check_name, surg_home
from surg.progress import ReportProgress, ignore_progress


@dataclass(frozen=True)
class Imported:
    dataset: Dataset
    skipped: list[str]  # frames without a mask


def import_dataset(
    paths: Sequence[Path],
    name: str,
    options: Options | None = None,
    report: ReportProgress = ignore_progress,
) -> Imported:
    """Check and store the sources as one dataset, or raise a `UserError` with every problem."""
    if check_name(name, "dataset").lower() == PHANTOM:
        raise UserError(f"'{name}' names the generated dataset. Choose another --name.")
    options, findings = options or Options(), Findings()
    sources = _read_sources(paths, options, findings)
    _hold_out(sources, options.test_videos)
    merge = merge_classes(sources, options, findings)
    jobs = _list_jobs(sources, merge.class_ids)
    _check_listing(jobs, findings)
    published_folds = {source.name: source.fold_count for source in sources if source.fold_count}

    def split(shows: Sequence[np.ndarray]) -> tuple[list[str], list[list[str]]]:
        videos, video_of = _videos(jobs, shows)
        splits, folds = draw_splits(videos, published_folds, options.folds, options.split_seed)
        return [splits[v] for v in video_of], [[each[v] for v in video_of] for each in folds]

    if options.folds and jobs:  # a dry run, so that a wrong number is refused before the decoding
        split([np.zeros(0, bool)] * len(jobs))
    try:
        with open_draft(merge.classes) as draft:
            decode_all(jobs, draft, findings, report)
            findings.stop_on_problems()
            entries: list[FrameRecord] = [job.entry for job in jobs if job.entry]
            splits, folds = split([entry.class_pixels[1:] > 0 for entry in entries])
            review(jobs, entries, merge.classes, splits, folds, findings)
            dataset_id = draft.finish(
                entries,
                splits,
                folds=folds,
                unlabelled=merge.unlabelled,
                tasks=merge.tasks,
                notes=findings.notes,
            )
            return Imported(publish(name, draft, dataset_id), findings.unmasked)
    except OSError as error:
        raise UserError(
            f"Cannot store the dataset in {surg_home()}: {error.strerror or error}. "
            "Make room there, or point SURG_HOME at another folder."
        ) from error


def _read_sources(paths: Sequence[Path], options: Options, findings: Findings) -> list[DataSource]:
    sources: list[DataSource] = []
    chosen = choose_importers(paths, options.formats)
    if options.classes and all(importer.public for importer, _ in chosen):
        raise UserError(
            f"--classes is for your own masks, but these are read as {chosen[0][0].name}, which "
            "has its own classes. Leave it out, or give --format folders."
        )
    for importer, tree in chosen:
        problems, skipped = len(findings.problems), len(findings.unmasked)
        with findings.collecting():
            found = [each for each in importer.read(tree, options, findings) if each.samples]
            sources += found
            if not found and len(findings.problems) == problems:
                unmasked = findings.unmasked[skipped:]
                hint = f"No mask was found for {examples(unmasked)}. " if unmasked else ""
                raise BadFile(
                    tree.root,
                    f"holds no frame with a mask, read as {importer.name}. {hint}"
                    "Check that both the frames and the masks are there.",
                )
    if not sources:
        findings.stop_on_problems()
    _tell_apart(sources)
    for source in sources:
        found_videos = {sample.video for sample in source.samples}
        if lacking := [video for video in source.published_videos if video not in found_videos]:
            findings.note(
                f"{source.name} lacks {len(lacking)} of its {len(source.published_videos)} "
                f"published videos, so scores will not compare with papers': {examples(lacking)}."
            )
    return sources


def _tell_apart(sources: Sequence[DataSource]) -> None:
    """Video ids are scoped by source, so two folders that are both called `data` need two names."""
    folders: dict[str, list[Path | None]] = {}
    for source in sources:
        namesakes = folders.setdefault(fold_case(source.name), [])
        if source.folder not in namesakes:
            namesakes.append(source.folder)
        if place := namesakes.index(source.folder):
            source.name += f"-{place + 1}"


def _hold_out(sources: Sequence[DataSource], wanted: Sequence[str]) -> None:
    videos = {(source.name, sample.video) for source in sources for sample in source.samples}
    chosen = set()
    for text in wanted:
        source_name, _, name = text.rpartition(":")
        among = [each for each in videos if fold_case(source_name) in ("", fold_case(each[0]))]
        number = name.lstrip("0") or name[:1]
        matches = [each for each in among if fold_case(each[1]) == fold_case(name)] or [
            each for each in among if re.findall(r"0*(\d+)", each[1]) == [number]
        ]
        if not matches:
            hint = suggest(name, {video for _, video in among or videos})
            raise UserError(f"--test-videos: no video is named '{text}'. {hint}")
        if len(matches) > 1:
            spelled = " or ".join(":".join(each) for each in sorted(matches))
            raise UserError(f"--test-videos: '{text}' is ambiguous. Write {spelled}.")
        chosen.add(matches[0])
    for source in sources:
        for sample in source.samples:
            if (source.name, sample.video) in chosen:
                sample.split = "test"


def _list_jobs(sources: Sequence[DataSource], class_ids: Sequence[np.ndarray]) -> list[DecodeTask]:
    """In an order that depends neither on the file system nor on a table's rows."""
    names = [source.name for source in sources]
    jobs = [
        DecodeTask(source.name, sample, table)
        for source, table in zip(sources, class_ids, strict=True)
        for sample in source.samples
    ]
    videos = {video: natural_key(video) for video in {job.sample.video for job in jobs}}
    return sorted(
        jobs,
        key=lambda job: (
            names.index(job.source),
            videos[job.sample.video],
            job.sample.video,
            natural_key(job.sample.name),
        ),
    )


def _video_key(job: DecodeTask) -> tuple[str, str, bool]:
    return job.source, job.sample.video, job.sample.sequel


def _check_listing(jobs: Sequence[DecodeTask], findings: Findings) -> None:
    frames: dict[tuple[str, str], Sample] = {}
    stated: dict[tuple[str, str, bool], dict[str, Sample]] = {}
    for job in jobs:
        sample = job.sample
        if (first := frames.setdefault((job.source, sample.name), sample)) is not sample:
            again = "listed twice" if first.image == sample.image else f"also in {first.image}"
            findings.problem(sample.image, f"this frame is {again}. Keep one of them.")
        if sample.split:
            stated.setdefault(_video_key(job), {}).setdefault(sample.split, sample)
    for (source, video, _), splits in stated.items():
        if len(splits) > 1:
            places = " and ".join(f"{split} ({each.name})" for split, each in splits.items())
            findings.problem(
                list(splits.values())[-1].image,
                f"video '{video}' of {source} is in {places}. Frames of one video are near "
                "copies, which would inflate the scores: put the whole video in one split.",
            )


def _videos(
    jobs: Sequence[DecodeTask], shows: Sequence[np.ndarray]
) -> tuple[list[Video], list[int]]:
    """The videos, and each frame's place among them."""
    places: dict[tuple[str, str, bool], int] = {}
    video_of = [places.setdefault(_video_key(job), len(places)) for job in jobs]
    shown = np.zeros((len(places), len(shows[0])), bool)
    np.logical_or.at(shown, video_of, np.array(shows))
    frames = Counter(video_of)
    samples = list(zip(video_of, (job.sample for job in jobs), strict=True))
    splits = {place: sample.split for place, sample in samples if sample.split}
    folds = {place: sample.fold for place, sample in samples}
    videos = [
        Video(
            source=source,
            frames=frames[place],
            shows=shown[place],
            split=splits.get(place),
            fold=folds[place],
        )
        for (source, _, _), place in places.items()
    ]
    return videos, video_of
