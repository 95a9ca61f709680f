"""Decodes and checks every frame of an import in parallel, and adds it to a draft."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from surg.cores import usable_cores
from surg.data.checks.findings import BadFile, Findings
from surg.data.names import clean_name
from surg.data.readers.pictures import DecodedImage, format_size, is_blank, read_image
from surg.data.readers.video import extract_frames
from surg.data.source import Sample
from surg.data.store.draft import Draft, FrameRecord
from surg.data.store.run_length import RunLengthMask
from surg.progress import ReportProgress

SECONDS_BETWEEN_REPORTS = 0.2


@dataclass(slots=True)
class DecodeJob:
    """One frame to decode, and the outcome once it is done."""

    source: str
    sample: Sample
    class_ids: NDArray[np.uint8]  # maps an index into the source's classes to the dataset's id
    record: FrameRecord | None = None  # stays None if the import has a problem
    blank: bool = False
    rotated: bool = False
    done: bool = False


def decode_all(
    jobs: Sequence[DecodeJob], draft: Draft, findings: Findings, report: ReportProgress
) -> None:
    """Run the jobs, recording bad files as problems. Each thread holds one frame at a time."""
    cores = usable_cores()
    stop = threading.Event()
    image_jobs = []
    video_jobs: dict[Path, dict[int, DecodeJob]] = {}
    for job in jobs:
        if job.sample.frame_index is None:
            image_jobs.append(job)
        else:
            video_jobs.setdefault(job.sample.image, {})[job.sample.frame_index] = job

    def decode_video(path: Path, jobs_by_index: dict[int, DecodeJob]) -> None:
        threads = max(1, cores // len(video_jobs))
        with findings.collecting():
            for index, encoded in extract_frames(path, jobs_by_index, threads):
                _decode_frame(jobs_by_index[index], draft, findings, encoded)
                if stop.is_set():
                    return
        for job in jobs_by_index.values():
            if not job.done:  # the video is bad, but its masks can still be checked
                with findings.collecting():
                    job.sample.mask.read()
                job.done = True

    # Videos go first, since each takes long.
    tasks: list[Callable[[], None]] = [partial(decode_video, *item) for item in video_jobs.items()]
    tasks += [partial(_decode_frame, job, draft, findings) for job in image_jobs]
    queue = iter(tasks)  # threads can share a list's iterator

    def run_tasks() -> None:
        while not stop.is_set() and (task := next(queue, None)):
            task()

    with ThreadPoolExecutor(cores) as pool:
        running = {pool.submit(run_tasks) for _ in range(cores)}
        try:
            while running:
                finished, running = wait(running, SECONDS_BETWEEN_REPORTS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                report("Checking frames", sum(job.done for job in jobs), len(jobs))
        finally:
            stop.set()


def _decode_frame(
    job: DecodeJob, draft: Draft, findings: Findings, encoded: bytes | None = None
) -> None:
    image = mask = None
    with findings.collecting():
        image = read_image(job.sample.image, encoded)
    with findings.collecting():
        mask = job.sample.mask.read()
    if image and mask:
        with findings.collecting():
            _crop_and_store(job, image, mask, draft, findings)
    job.done = True


def _crop_and_store(
    job: DecodeJob, image: DecodedImage, mask: RunLengthMask, draft: Draft, findings: Findings
) -> None:
    sample = job.sample
    if image.rotated and image.size != mask.size:  # annotated in a tool that ignores EXIF
        image = read_image(sample.image, apply_exif=False)
    pixels, corner = image.pixels, (0, 0)
    if sample.crop:
        left, top, right, bottom = sample.crop.box
        if mask.size == sample.crop.original:
            mask = RunLengthMask.of(mask.to_array()[top:bottom, left:right])
        if image.size == sample.crop.original:
            pixels, corner = pixels[top:bottom, left:right], (left, top)
        elif image.size != (right - left, bottom - top):
            raise BadFile(
                sample.image,
                f"is {format_size(image.size)}, but this dataset's frames are "
                f"{format_size(sample.crop.original)}, so its border cannot be cropped. "
                "Import the original files, or list these in a frames.csv.",
            )
    if pixels.shape[:2] != mask.shape:
        raise BadFile(
            sample.mask.path,
            f"is {format_size(mask.size)}, but its frame {sample.image} is "
            f"{format_size(image.size)}. Masks are never resized: export both at one size.",
        )
    if findings.problems:  # the import will fail, so the remaining frames are only checked
        return
    job.rotated = image.rotated
    job.blank = is_blank(pixels)
    job.record = draft.add(
        name=clean_name(sample.name),
        video=clean_name(sample.video),
        source=job.source,
        encoded=image.encoded,
        pixels=pixels,
        mask=mask.with_values(job.class_ids[mask.values]),
        corner=corner,
    )
