"""The files of a prediction: palette PNGs, overlay pictures and videos, and the table."""

import zlib
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange
from PIL import Image

from surg.data.readers.tables import TableWriter
from surg.data.store.frames import Pixels
from surg.inference.drawing import OverlayRenderer
from surg.inference.inputs import Input, PredictionJob, claim_folders
from surg.inference.reading import InputFrame, Timing

# An overlay is for looking at. At x264's default preset, encoding it would outlast the network.
ENCODER_OPTIONS = {"preset": "ultrafast", "crf": "26"}
JPEG_QUALITY = 92
SMPTE_170M = 6  # FFmpeg's number for the matrix that OpenCV converts with
LEAST_AREA_SEEN = 0.1  # percent of the frame; less is usually a speck on another instrument


def new_file(path: Path) -> BinaryIO:
    """Never writes through a link, whose other end could be an input."""
    try:
        path.unlink()
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("xb")


class VideoWriter:
    """H.264 in MP4, with each frame at the time that its source gave it."""

    def __init__(self, path: Path, timing: Timing, shape: tuple[int, ...]) -> None:
        self._timing, self._shape, self._file = timing, shape, new_file(path)
        self._container = av.open(self._file, "w", "mp4")
        self._stream: Any = self._container.add_stream("libx264", timing.rate, ENCODER_OPTIONS)
        codec = self._stream.codec_context
        codec.height, codec.width = (side + side % 2 for side in shape[:2])  # as players need
        codec.pix_fmt, codec.colorspace, codec.color_range = "yuv420p", SMPTE_170M, ColorRange.MPEG
        codec.time_base = self._stream.time_base = timing.time_base
        codec.thread_count = 1
        if timing.pixel_aspect:
            codec.sample_aspect_ratio = timing.pixel_aspect
        self._durations: dict[int, int] = {}  # of the frames that the encoder still holds

    def add(self, picture: Any, time: int, duration: int) -> None:
        height, width = self._shape[:2]
        if picture.shape != self._shape:  # a stream may change its size on the way
            picture = cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)
        if height % 2 or width % 2:
            picture = cv2.copyMakeBorder(picture, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        planes: Any = cv2.cvtColor(picture, cv2.COLOR_RGB2YUV_I420)
        frame = av.VideoFrame.from_numpy_buffer(planes, "yuv420p")
        frame.pts, frame.time_base, self._durations[time] = time, self._timing.time_base, duration
        self._encode(frame)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts)
            self._container.mux(packet)

    def close(self) -> None:
        with self._file, self._container:
            self._encode(None)


class Outputs:
    """Takes the frames in order. `names` holds the instruments to show, by label."""

    def __init__(
        self, job: PredictionJob, names: Mapping[int, str], palette: Pixels, prompted: bool
    ) -> None:
        self._job, self._names, self._palette, self._prompted = job, names, palette, prompted
        self._artist = OverlayRenderer(names, palette)
        self._video: VideoWriter | None = None
        self.seen = dict.fromkeys(names.values(), 0)  # in how many frames
        self.frames = 0
        self.existence: float | None = None  # the prompt's highest in any frame
        claim_folders(job.labels.parent)
        new_file(job.table).close()
        areas = [f"{name} (% of frame)" for name in names.values()]
        header = ["file", "frame", "seconds", "instruments", *areas, *["existence"] * prompted]
        self._table = TableWriter(job.table, header)

    def add(self, frame: InputFrame, labels: Pixels, finding: Any) -> None:
        if not frame.index:
            self._begin(frame.source)
        self._add_label_map(frame, labels)
        self._add_overlay(frame, self._artist.draw(frame.image, labels))
        self._add_row(frame, labels, finding)
        self.frames += 1
        if finding and finding.existence is not None:
            self.existence = max(self.existence or 0.0, finding.existence)

    def _begin(self, source: Input) -> None:
        self._end_video()
        if source.is_video:  # an earlier video of this name may have been longer
            for stale in self._job.label_map(source, 0).parent.glob("[0-9]" * 6 + "*.png"):
                stale.unlink()

    def _add_label_map(self, frame: InputFrame, labels: Pixels) -> None:
        picture = Image.fromarray(labels)
        picture.putpalette(self._palette.tobytes())
        with new_file(self._job.label_map(frame.source, frame.index)) as file:
            picture.save(file, "PNG", compress_type=zlib.Z_RLE)  # quickest on long runs

    def _add_overlay(self, frame: InputFrame, picture: Pixels) -> None:
        if frame.timing is None:
            with new_file(self._job.overlay(frame.source)) as file:
                Image.fromarray(picture).save(file, "JPEG", quality=JPEG_QUALITY)
            return
        if self._video is None:
            self._video = VideoWriter(self._job.overlay(frame.source), frame.timing, picture.shape)
        self._video.add(picture, frame.time, frame.duration)

    def _add_row(self, frame: InputFrame, labels: Pixels, finding: Any) -> None:
        counts = np.bincount(labels[labels > 0], minlength=len(self._palette))
        areas = {name: 100 * counts[label] / labels.size for label, name in self._names.items()}
        seen = [
            name
            for name, area in areas.items()
            if (finding.present if self._prompted else area >= LEAST_AREA_SEEN)
        ]
        for name in seen:
            self.seen[name] += 1
        seconds = f"{float(frame.time * frame.timing.time_base):.3f}" if frame.timing else None
        cells = [frame.source.shown, frame.index, seconds, "; ".join(seen)]
        cells += [round(area, 3) for area in areas.values()]
        self._table.add([*cells, finding.existence] if self._prompted else cells)

    def _end_video(self) -> None:
        video, self._video = self._video, None
        if video:
            video.close()

    def close(self) -> None:
        with closing(self._table):
            self._end_video()
