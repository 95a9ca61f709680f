"""Runs an import: lists the frames, decodes and checks them, draws the splits, and stores them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from surg.data.checks.duplicates import find_duplicates
from surg.data.checks.findings import BadFile, Findings, examples
from surg.data.checks.leaks import find_leaks
from surg.data.importers import choose_importers
from surg.data.importing.class_map import merge_classes
from surg.data.importing.decoding import DecodeJob, decode_all
from surg.data.importing.notes import add_notes
from surg.data.names import fold_case, natural_key
from surg.data.phantom import NAME as PHANTOM
from surg.data.source import DataSource, Options
from surg.data.splits.draw import VideoSummary, draw_splits
from surg.data.store.catalog import commit_draft, open_draft
from surg.data.store.dataset import Dataset
from surg.errors import UserError, suggest
from surg.home import check_name, surg_home
from surg.progress import ReportProgress, ignore_progress


@dataclass(frozen=True)
class ImportResult:
    dataset: Dataset
    skipped: list[str]  # frames without a mask


def import_dataset(
    paths: Sequence[Path],
    name: str,
    options: Options | None = None,
    report: ReportProgress = ignore_progress,
) -> ImportResult:
    """Check the sources at these paths, and store them as one dataset.

    Raises:
        UserError: A check failed. The message lists every problem, and nothing is stored.
    """
    if check_name(name, "dataset").lower() == PHANTOM:
        raise UserError(f"'{name}' names the generated dataset. Choose another --name.")
    options = options or Options()
    findings = Findings()
    sources = _read_sources(paths, options, findings)
    _mark_test_videos(sources, options.test_videos)
    merged = merge_classes(sources, options, findings)
    jobs = _list_jobs(sources, merged.class_ids)
    _check_listed_once(jobs, findings)
    _check_videos_in_one_split(jobs, findings)
    if options.folds and jobs:
        # A dry run without classes, so that a wrong --folds is refused before the slow decoding.
        _split_frames(sources, jobs, np.zeros((len(jobs), 0), bool), options)
    try:
        with open_draft(merged.classes) as draft:
            decode_all(jobs, draft, findings, report)
            findings.raise_if_problems()
            records = [job.record for job in jobs if job.record]
            # (frames, classes), without background
            present = np.array([record.class_pixels[1:] > 0 for record in records])
            _check_any_class_present(present)
            splits, folds = _split_frames(sources, jobs, present, options)
            add_notes(jobs, records, merged.classes, present, splits, folds, findings)
            dataset_id = draft.finish(
                records,
                splits,
                folds=folds,
                unlabelled=merged.unlabelled,
                tasks=merged.tasks,
                notes=findings.notes,
            )
            dataset = commit_draft(name, draft, dataset_id)
    except OSError as error:
        raise UserError(
            f"Cannot store the dataset in {surg_home()}: {error.strerror or error}. "
            "Make room there, or point SURG_HOME at another folder."
        ) from error
    return ImportResult(dataset, findings.frames_without_mask)


def _read_sources(paths: Sequence[Path], options: Options, findings: Findings) -> list[DataSource]:
    chosen = choose_importers(paths, options.formats)
    if options.classes and all(importer.public for importer, _ in chosen):
        first_importer, _ = chosen[0]
        raise UserError(
            f"--classes is for your own masks, but these are read as {first_importer.name}, which "
            "has its own classes. Leave it out, or give --format folders."
        )
    sources: list[DataSource] = []
    for importer, tree in chosen:
        problems_before = len(findings.problems)
        skipped_before = len(findings.frames_without_mask)
        with findings.collecting():
            found = [source for source in importer.read(tree, options, findings) if source.samples]
            sources += found
            if not found and len(findings.problems) == problems_before:
                skipped = findings.frames_without_mask[skipped_before:]
                hint = f"No mask was found for {examples(skipped)}. " if skipped else ""
                raise BadFile(
                    tree.root,
                    f"holds no frame with a mask, read as {importer.name}. {hint}"
                    "Check that both the frames and the masks are there.",
                )
    if not sources:
        findings.raise_if_problems()
    _make_names_unique(sources)
    for source in sources:
        _note_missing_videos(source, findings)
    return sources


def _make_names_unique(sources: Sequence[DataSource]) -> None:
    """Add -2, -3 and so on to sources that have the same name and come from different folders.

    A video is identified by its source's name and its own, so otherwise their videos would merge.
    """
    folders_by_name: dict[str, list[Path | None]] = {}
    for source in sources:
        folders = folders_by_name.setdefault(fold_case(source.name), [])
        if source.folder not in folders:
            folders.append(source.folder)
        if position := folders.index(source.folder):
            source.name += f"-{position + 1}"


def _note_missing_videos(source: DataSource, findings: Findings) -> None:
    found = {sample.video for sample in source.samples}
    if missing := [video for video in source.published_videos if video not in found]:
        findings.note(
            f"{source.name} lacks {len(missing)} of its {len(source.published_videos)} "
            f"published videos, so scores will not compare with papers': {examples(missing)}."
        )


def _mark_test_videos(sources: Sequence[DataSource], test_videos: Sequence[str]) -> None:
    videos = {(source.name, sample.video) for source in sources for sample in source.samples}
    chosen = {_find_video(text, videos) for text in test_videos}
    for source in sources:
        for sample in source.samples:
            if (source.name, sample.video) in chosen:
                sample.split = "test"


def _find_video(text: str, videos: set[tuple[str, str]]) -> tuple[str, str]:
    """Return the source and video that `[SOURCE:]VIDEO` names. A video's number names it too."""
    wanted_source, _, wanted = text.rpartition(":")
    candidates = [
        (source, video)
        for source, video in videos
        if not wanted_source or fold_case(source) == fold_case(wanted_source)
    ]
    number = wanted.lstrip("0") or wanted[:1]
    by_name = [(s, video) for s, video in candidates if fold_case(video) == fold_case(wanted)]
    by_number = [(s, video) for s, video in candidates if re.findall(r"0*(\d+)", video) == [number]]
    matches = by_name or by_number
    if not matches:
        hint = suggest(wanted, {video for _, video in candidates or videos})
        raise UserError(f"--test-videos: no video is named '{text}'. {hint}")
    if len(matches) > 1:
        choices = " or ".join(f"{source}:{video}" for source, video in sorted(matches))
        raise UserError(f"--test-videos: '{text}' is ambiguous. Write {choices}.")
    return matches[0]


def _list_jobs(
    sources: Sequence[DataSource], class_ids: Sequence[NDArray[np.uint8]]
) -> list[DecodeJob]:
    """Return a job per frame, in an order that the file system and a table's rows do not affect."""
    jobs = [
        DecodeJob(source.name, sample, lookup_table)
        for source, lookup_table in zip(sources, class_ids, strict=True)
        for sample in source.samples
    ]
    source_names = [source.name for source in sources]
    video_order = {video: natural_key(video) for video in {job.sample.video for job in jobs}}
    return sorted(
        jobs,
        key=lambda job: (
            source_names.index(job.source),
            video_order[job.sample.video],
            job.sample.video,
            natural_key(job.sample.name),
        ),
    )


def _video_key(job: DecodeJob) -> tuple[str, str, bool]:
    """Return what identifies a frame's video. Its official test frames count as another video."""
    return job.source, job.sample.video, job.sample.official_test


def _check_listed_once(jobs: Sequence[DecodeJob], findings: Findings) -> None:
    for rows in find_duplicates((job.source, job.sample.name) for job in jobs):
        first, *repeats = (jobs[row].sample.image for row in rows)
        for image in repeats:
            where = "listed twice" if image == first else f"also in {first}"
            findings.problem(image, f"this frame is {where}. Keep one of them.")


def _check_videos_in_one_split(jobs: Sequence[DecodeJob], findings: Findings) -> None:
    videos = [_video_key(job) for job in jobs]
    for leak in find_leaks(videos, [job.sample.split for job in jobs]):
        source, video, _ = videos[leak.rows[0]]
        samples = [jobs[rows[0]].sample for rows in leak.rows_by_split.values()]  # one per split
        where = " and ".join(f"{sample.split} ({sample.name})" for sample in samples)
        findings.problem(
            samples[-1].image,
            f"video '{video}' of {source} is in {where}. Frames of one video are near "
            "copies, which would inflate the scores: put the whole video in one split.",
        )


def _check_any_class_present(present: NDArray[np.bool_]) -> None:
    if not present.any():
        raise UserError(
            "Nothing was imported: no mask shows any class. If the masks draw instruments as "
            "255, which otherwise means 'ignore', declare 255 in classes.csv."
        )


def _split_frames(
    sources: Sequence[DataSource],
    jobs: Sequence[DecodeJob],
    present: NDArray[np.bool_],
    options: Options,
) -> tuple[list[str], list[list[str]]]:
    """Return each frame's split, and its split in each fold. `present` is (frames, classes)."""
    videos, video_of_frame = _summarise_videos(jobs, present)
    published_folds = {source.name: source.fold_count for source in sources if source.fold_count}
    splits, folds = draw_splits(videos, published_folds, options.folds, options.split_seed)

    def per_frame(video_splits: Sequence[str]) -> list[str]:
        return [video_splits[video] for video in video_of_frame]

    return per_frame(splits), [per_frame(fold) for fold in folds]


def _summarise_videos(
    jobs: Sequence[DecodeJob], present: NDArray[np.bool_]
) -> tuple[list[VideoSummary], list[int]]:
    """Return the videos, and the index of each frame's video."""
    indices: dict[tuple[str, str, bool], int] = {}
    video_of_frame = [indices.setdefault(_video_key(job), len(indices)) for job in jobs]
    present_in_video = np.zeros((len(indices), present.shape[1]), bool)  # (videos, classes)
    np.logical_or.at(present_in_video, video_of_frame, present)
    frame_counts = Counter(video_of_frame)
    splits: dict[int, str] = {}
    folds: dict[int, int | None] = {}
    for index, job in zip(video_of_frame, jobs, strict=True):
        folds[index] = job.sample.fold
        if job.sample.split:
            splits[index] = job.sample.split
    videos = [
        VideoSummary(
            source=source,
            frames=frame_counts[index],
            present=present_in_video[index],
            split=splits.get(index),
            fold=folds[index],
        )
        for (source, _, _), index in indices.items()
    ]
    return videos, video_of_frame
