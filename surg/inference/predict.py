"""Segments pictures and videos. It reads, predicts and writes at once, a batch at a time."""

from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from surg.cores import usable_cores
from surg.data.checks.findings import BadFile, counted
from surg.data.store.frames import Pixels
from surg.data.store.overlay import PALETTE
from surg.errors import StoppedError, UserError
from surg.inference.bundle import open_bundle, read_bundle_metadata
from surg.inference.inputs import PredictionJob
from surg.inference.reading import InputFrame, read_frames
from surg.inference.writing import PredictionWriter
from surg.progress import ReportProgress, ignore_progress

MAX_BATCH_FRAMES = 8
MAX_BATCH_BYTES = 64 << 20  # very large frames make smaller batches

# A label map and, with a prompt, the frame's result from the segmenter's `find`.
type FrameResult = tuple[Pixels, Any]


@dataclass(frozen=True, kw_only=True)
class PredictionSummary:
    """The result of `surg predict`."""

    frames: int
    seen: dict[str, int]  # instrument or prompt → the number of frames that show it
    existence: float | None  # the prompt's highest probability in any frame
    failed: list[str]  # a message for each file that could not be read
    labels: str
    overlays: str
    table: str

    def describe(self) -> str:
        lines = [f"Segmented {counted(self.frames, 'frame')}."]
        for name, frame_count in self.seen.items():
            presence = f"in {counted(frame_count, 'frame')}" if frame_count else "absent"
            lines.append(f"  {name}: {presence}")
        if self.existence is not None:
            up_to = "up to " if self.frames > 1 else ""
            lines[-1] += f" (existence {up_to}{self.existence:.2f})"
        lines.append(f"Label maps: {self.labels}")
        lines.append(f"Overlays: {self.overlays}")
        lines.append(f"Table: {self.table}")
        return "\n".join(lines)

    def raise_for_failures(self) -> None:
        """Raise an error that lists the unreadable files, if there are any."""
        if self.failed:
            heading = f"{counted(len(self.failed), 'file')} could not be read in full:"
            error_class = StoppedError if self.frames else UserError
            raise error_class("\n  ".join([heading, *self.failed]))


def predict_with_bundle(
    bundle: Path,
    job: PredictionJob,
    prompt: str | None = None,
    report: ReportProgress = ignore_progress,
) -> PredictionSummary:
    """Load a model bundle, and run the job with it."""
    return run_prediction(open_bundle(bundle), _read_palette(bundle), job, prompt, report)


def run_prediction(
    segmenter: Any, palette: Pixels, job: PredictionJob, prompt: str | None, report: ReportProgress
) -> PredictionSummary:
    """Segment every frame of the job's inputs, and write the results.

    While one batch is segmented, one thread reads the next and another writes the previous one.
    """
    names = _label_names(segmenter, prompt)
    cv2.setNumThreads(min(cv2.getNumThreads(), usable_cores()))  # it ignores OMP_NUM_THREADS
    failed: list[str] = []
    try:
        with (
            closing(PredictionWriter(job, names, palette, prompted=prompt is not None)) as writer,
            closing(_read_batches(job, failed, report)) as batches,
            ThreadPoolExecutor(1) as read_thread,
            ThreadPoolExecutor(1) as write_thread,
        ):
            last_write: Future[None] = write_thread.submit(lambda: None)
            next_batch: Future[list[InputFrame]] = read_thread.submit(next, batches, [])
            while batch := next_batch.result():
                next_batch = read_thread.submit(next, batches, [])
                results = _segment_batch(segmenter, batch, prompt)
                last_write.result()  # so that batches do not pile up in memory
                last_write = write_thread.submit(_write_batch, writer, batch, results)
            last_write.result()
    except OSError as error:
        raise StoppedError(
            f"Cannot write {error.filename or job.labels.parent}: {error.strerror}. "
            "Make room, or choose another --out."
        ) from error
    return PredictionSummary(
        frames=writer.frame_count,
        seen=writer.seen_counts,
        existence=writer.max_existence,
        failed=failed,
        labels=str(job.labels),
        overlays=str(job.overlays),
        table=str(job.table),
    )


def _read_palette(bundle: Path) -> Pixels:
    """Return a palette (256 × 3) that starts with the colours stored in the bundle."""
    colours = read_bundle_metadata(bundle)["colours"]
    palette = PALETTE.copy()
    palette[: len(colours)] = colours
    return palette


def _label_names(segmenter: Any, prompt: str | None) -> dict[int, str]:
    """Return the name of each label but background. A prompt is the name of label 1.

    Raises:
        UserError: The model cannot read the prompt.
    """
    if prompt is None:
        return {label: segmenter.classes[label] for label in sorted(segmenter.class_ids) if label}
    if not hasattr(segmenter, "find"):
        raise UserError("This model reads no text. Leave out --prompt, or use a RoSIS model.")
    try:
        segmenter.find([], prompt)
    except ValueError as error:
        raise UserError(f"--prompt: {error}") from error
    return {1: " ".join(prompt.split())}


def _read_batches(
    job: PredictionJob, failed: list[str], report: ReportProgress
) -> Generator[list[InputFrame], None, None]:
    """Yield the inputs' frames in batches, and add a message to `failed` for each bad file."""
    batch: list[InputFrame] = []
    for files_done, source in enumerate(job.inputs, 1):
        expected_frames = 0
        try:
            for frames_done, frame in enumerate(read_frames(source), 1):
                batch.append(frame)
                if _is_full(batch):
                    yield batch
                    batch = []
                if frame.timing:
                    # The file may understate its length, and the progress bar must not end early.
                    expected_frames = max(frame.timing.frame_count, frames_done + 1)
                    report(source.relative_path, frames_done, expected_frames)
        except BadFile as problem:
            failed.append(str(problem))
        if expected_frames:
            report(source.relative_path, expected_frames, expected_frames)
        report("Files", files_done, len(job.inputs))
    if batch:
        yield batch


def _is_full(batch: list[InputFrame]) -> bool:
    batch_bytes = sum(frame.image.nbytes for frame in batch)
    return len(batch) == MAX_BATCH_FRAMES or batch_bytes > MAX_BATCH_BYTES


def _segment_batch(
    segmenter: Any, batch: list[InputFrame], prompt: str | None
) -> list[FrameResult]:
    images = [frame.image for frame in batch]
    if prompt is None:
        return [(labels, None) for labels in segmenter.segment(images)]
    return [(result.mask.astype(np.uint8), result) for result in segmenter.find(images, prompt)]


def _write_batch(
    writer: PredictionWriter, batch: list[InputFrame], results: list[FrameResult]
) -> None:
    for frame, (labels, prompt_result) in zip(batch, results, strict=True):
        writer.add(frame, labels, prompt_result)
