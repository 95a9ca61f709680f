"""Decoding and checking every frame of an import, on all cores, into a draft."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from surg.data.findings import BadFile, Findings
from surg.data.names import clean
from surg.data.readers.pictures import DecodedImage, describe, is_blank, read_picture
from surg.data.readers.video import frames_at
from surg.data.run_length import RunLengthMask
from surg.data.source import Sample
from surg.data.store.draft import Draft, FrameRecord
from surg.progress import ReportProgress

SECONDS_BETWEEN_REPORTS = 0.2


@dataclass(slots=True)
class DecodeTask:
    source: str
    sample: Sample
    class_ids: NDArray[np.uint8]  # by place in the source's classes
    entry: FrameRecord | None = None
    blank: bool = False
    turned: bool = False
    done: bool = False


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def decode_all(
    jobs: Sequence[DecodeTask], draft: Draft, findings: Findings, report: ReportProgress
) -> None:
    """Fill in each job, or add to the problems. Each thread holds one frame at a time."""
    cores, stop = core_count(), threading.Event()
    videos: dict[Path, dict[int, DecodeTask]] = {}
    for job in jobs:
        if job.sample.frame_index is not None:
            videos.setdefault(job.sample.image, {})[job.sample.frame_index] = job

    def decode_video(path: Path, by_index: dict[int, DecodeTask]) -> None:
        with findings.collecting():
            for index, encoded in frames_at(path, by_index, max(1, cores // len(videos))):
                _decode(by_index[index], draft, findings, encoded)
                if stop.is_set():
                    return
        for job in by_index.values():
            if not job.done:  # the video is bad, but its masks can still be checked
                with findings.collecting():
                    job.sample.mask.read()
                job.done = True

    # Videos go first, since each is long. A list's iterator can be shared between threads.
    tasks: list[Callable[[], None]] = [partial(decode_video, *video) for video in videos.items()]
    tasks += [partial(_decode, j, draft, findings) for j in jobs if j.sample.frame_index is None]
    queue = iter(tasks)

    def work() -> None:
        while not stop.is_set() and (task := next(queue, None)):
            task()

    with ThreadPoolExecutor(cores) as pool:
        running = {pool.submit(work) for _ in range(cores)}
        try:
            while running:
                finished, running = wait(running, SECONDS_BETWEEN_REPORTS, FIRST_EXCEPTION)
                for worker in finished:
                    worker.result()
                report("Checking frames", sum(job.done for job in jobs), len(jobs))
        finally:
            stop.set()


def _decode(
    job: DecodeTask, draft: Draft, findings: Findings, encoded: bytes | None = None
) -> None:
    picture = mask = None
    with findings.collecting():
        picture = read_picture(job.sample.image, encoded)
    with findings.collecting():
        mask = job.sample.mask.read()
    if picture and mask:
        with findings.collecting():
            _store(job, picture, mask, draft, findings)
    job.done = True


def _store(
    job: DecodeTask, picture: DecodedImage, mask: RunLengthMask, draft: Draft, findings: Findings
) -> None:
    sample = job.sample
    if (
        picture.rotated and picture.size != mask.shape[::-1]
    ):  # annotated by a tool that ignores EXIF
        picture = read_picture(sample.image, apply_exif=False)
    pixels, corner = picture.pixels, (0, 0)
    if sample.crop:
        left, top, right, bottom = sample.crop.box
        if mask.shape[::-1] == sample.crop.original:
            mask = RunLengthMask.of(mask.to_array()[top:bottom, left:right])
        if picture.size == sample.crop.original:
            pixels, corner = pixels[top:bottom, left:right], (left, top)
        elif picture.size != (right - left, bottom - top):
            raise BadFile(
                sample.image,
                f"is {describe(picture.size)}, but this dataset's frames are "
                f"{describe(sample.crop.original)}, so its border cannot be cropped. "
                "Import the original files, or list these in a frames.csv.",
            )
    if pixels.shape[:2] != mask.shape:
        raise BadFile(
            sample.mask.path,
            f"is {describe(mask.shape[::-1])}, but its frame {sample.image} is "
            f"{describe(picture.size)}. Masks are never resized: export both at one size.",
        )
    if findings.problems:  # nothing will be kept, so the rest is only checked
        return
    job.turned, job.blank = picture.rotated, is_blank(pixels)
    job.entry = draft.add(
        name=clean(sample.name),
        video=clean(sample.video),
        source=job.source,
        encoded=picture.encoded,
        pixels=pixels,
        mask=mask.with_values(job.class_ids[mask.values]),
        corner=corner,
    )
