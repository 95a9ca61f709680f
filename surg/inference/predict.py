"""Reading, segmenting and writing at the same time, with a few batches in memory at most."""

from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from surg.data.findings import BadFile, counted
from surg.data.store.frames import Pixels
from surg.data.store.overlay import PALETTE
from surg.errors import StoppedError, UserError
from surg.inference.bundle import open_bundle, read_bundle_metadata
from surg.inference.inputs import PredictionJob
from surg.inference.reading import InputFrame, read_frames
from surg.inference.writing import Outputs
from surg.progress import ReportProgress, ignore_progress

BATCH_FRAMES = 8
BATCH_BYTES = 64 << 20  # very large frames make smaller batches

Answer = tuple[Pixels, Any]  # a label map and, for a prompt, the segmenter's finding


@dataclass(frozen=True, kw_only=True)
class Prediction:
    frames: int
    seen: dict[str, int]  # instrument, or prompt → in how many frames
    existence: float | None  # the prompt's highest probability in any frame
    failed: list[str]  # each names a file and its fault
    labels: str
    overlays: str
    table: str

    def describe(self) -> str:
        lines = [f"Segmented {counted(self.frames, 'frame')}."]
        for name, frames in self.seen.items():
            lines.append(f"  {name}: {'in ' + counted(frames, 'frame') if frames else 'absent'}")
        if self.existence is not None:
            lines[-1] += f" (existence {'up to ' * (self.frames > 1)}{self.existence:.2f})"
        places = {"Label maps": self.labels, "Overlays": self.overlays, "Table": self.table}
        return "\n".join(lines + [f"{what}: {path}" for what, path in places.items()])

    def raise_for_failures(self) -> None:
        if self.failed:
            heading = f"{counted(len(self.failed), 'file')} could not be read in full:"
            kind = StoppedError if self.frames else UserError
            raise kind("\n  ".join([heading, *self.failed]))


def predict_all(
    bundle: Path,
    job: PredictionJob,
    prompt: str | None = None,
    report: ReportProgress = ignore_progress,
) -> Prediction:
    return stream(open_bundle(bundle), _palette(bundle), job, prompt, report)


def stream(
    segmenter: Any, palette: Pixels, job: PredictionJob, prompt: str | None, report: ReportProgress
) -> Prediction:
    names = _names(segmenter, prompt)
    failed: list[str] = []
    try:
        with (
            closing(Outputs(job, names, palette, prompted=prompt is not None)) as outputs,
            closing(_batches(job, failed, report)) as batches,
            ThreadPoolExecutor(1) as reader,
            ThreadPoolExecutor(1) as writer,
        ):
            written: Future[None] = writer.submit(lambda: None)
            upcoming: Future[list[InputFrame]] = reader.submit(next, batches, [])
            while batch := upcoming.result():
                upcoming = reader.submit(next, batches, [])
                answers = _answer(segmenter, batch, prompt)
                written.result()
                written = writer.submit(_write, outputs, batch, answers)
            written.result()
    except OSError as error:
        raise StoppedError(
            f"Cannot write {error.filename or job.labels.parent}: {error.strerror}. "
            "Make room, or choose another --out."
        ) from error
    return Prediction(
        frames=outputs.frames,
        seen=outputs.seen,
        existence=outputs.existence,
        failed=failed,
        labels=str(job.labels),
        overlays=str(job.overlays),
        table=str(job.table),
    )


def _palette(bundle: Path) -> Pixels:
    colours, palette = read_bundle_metadata(bundle)["colours"], PALETTE.copy()
    palette[: len(colours)] = colours
    return palette


def _names(segmenter: Any, prompt: str | None) -> dict[int, str]:
    """What each label stands for."""
    if prompt is None:
        return {label: segmenter.classes[label] for label in sorted(segmenter.class_ids) if label}
    if not hasattr(segmenter, "find"):
        raise UserError("This model reads no text. Leave out --prompt, or use a RoSIS model.")
    try:
        segmenter.find([], prompt)
    except ValueError as error:
        raise UserError(f"--prompt: {error}") from error
    return {1: " ".join(prompt.split())}


def _batches(
    job: PredictionJob, failed: list[str], report: ReportProgress
) -> Generator[list[InputFrame], None, None]:
    batch: list[InputFrame] = []
    for done, source in enumerate(job.inputs, 1):
        expected = 0
        try:
            for number, frame in enumerate(read_frames(source), 1):
                batch.append(frame)
                if len(batch) == BATCH_FRAMES or sum(f.image.nbytes for f in batch) > BATCH_BYTES:
                    yield batch
                    batch = []
                if frame.timing:
                    expected = max(frame.timing.frame_count, number + 1)
                    report(source.shown, number, expected)
        except BadFile as problem:
            failed.append(str(problem))
        if expected:
            report(source.shown, expected, expected)
        report("Files", done, len(job.inputs))
    if batch:
        yield batch


def _answer(segmenter: Any, batch: list[InputFrame], prompt: str | None) -> list[Answer]:
    images = [frame.image for frame in batch]
    if prompt is None:
        return [(labels, None) for labels in segmenter.segment(images)]
    return [(found.mask.astype(np.uint8), found) for found in segmenter.find(images, prompt)]


def _write(outputs: Outputs, batch: list[InputFrame], answers: list[Answer]) -> None:
    for frame, answer in zip(batch, answers, strict=True):
        outputs.add(frame, *answer)
