"""Writes a prediction's files: palette PNGs, overlay pictures and videos, and the table."""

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
from surg.inference.inputs import InputFile, PredictionJob, create_output_folders
from surg.inference.reading import InputFrame, VideoTiming

# Overlays are only for viewing. At x264's default preset, encoding takes longer than the model.
ENCODER_OPTIONS = {"preset": "ultrafast", "crf": "26"}
JPEG_QUALITY = 92
SMPTE_170M = 6  # FFmpeg's id of the colour matrix that OpenCV uses
MIN_SEEN_AREA = 0.1  # percent of the frame; less is usually a speck on another instrument


def _open_new_file(path: Path) -> BinaryIO:
    """Open a new file for writing, in place of any old one.

    The old one is deleted and not overwritten, since it could be a link to an input.
    """
    try:
        path.unlink()
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("xb")


class VideoWriter:
    """Writes H.264 in MP4, and keeps each frame's time from the source video."""

    def __init__(self, path: Path, timing: VideoTiming, shape: tuple[int, ...]) -> None:
        self._timing = timing
        self._shape = shape
        self._file = _open_new_file(path)
        self._container = av.open(self._file, "w", "mp4")
        self._stream: Any = self._container.add_stream("libx264", timing.rate, ENCODER_OPTIONS)
        codec = self._stream.codec_context
        height, width = shape[:2]
        codec.height = height + height % 2  # yuv420p, which players expect, needs even sizes
        codec.width = width + width % 2
        codec.pix_fmt = "yuv420p"
        codec.colorspace = SMPTE_170M
        codec.color_range = ColorRange.MPEG
        codec.time_base = self._stream.time_base = timing.time_base
        codec.thread_count = 1
        if timing.pixel_aspect:
            codec.sample_aspect_ratio = timing.pixel_aspect
        self._durations: dict[int, int] = {}  # by time, for the frames still in the encoder

    def add(self, picture: Any, time: int, duration: int) -> None:
        """Append an RGB picture (H × W × 3). Times are in ticks of the video's time base."""
        height, width = self._shape[:2]
        if picture.shape != self._shape:  # a video can change its size midway
            picture = cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)
        if height % 2 or width % 2:
            picture = cv2.copyMakeBorder(picture, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        planes: Any = cv2.cvtColor(picture, cv2.COLOR_RGB2YUV_I420)
        frame = av.VideoFrame.from_numpy_buffer(planes, "yuv420p")
        frame.pts = time
        frame.time_base = self._timing.time_base
        self._durations[time] = duration
        self._encode(frame)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        """Encode a frame and write the finished packets. None flushes the encoder."""
        for packet in self._stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts)
            self._container.mux(packet)

    def close(self) -> None:
        with self._file, self._container:
            self._encode(None)


class PredictionWriter:
    """Writes each frame's label map, overlay and table row. Frames must be added in order.

    `names` holds the instruments to show, by label.
    """

    def __init__(
        self, job: PredictionJob, names: Mapping[int, str], palette: Pixels, prompted: bool
    ) -> None:
        self._job = job
        self._names = names
        self._palette = palette
        self._prompted = prompted
        self._renderer = OverlayRenderer(names, palette)
        self._video: VideoWriter | None = None
        self.frame_count = 0
        self.seen_counts = dict.fromkeys(names.values(), 0)  # name → frames that show it
        self.max_existence: float | None = None  # the prompt's highest probability in any frame
        create_output_folders(job.labels.parent)
        _open_new_file(job.table).close()
        header = ["file", "frame", "seconds", "instruments"]
        header += [f"{name} (% of frame)" for name in names.values()]
        if prompted:
            header.append("existence")
        self._table = TableWriter(job.table, header)

    def add(self, frame: InputFrame, labels: Pixels, prompt_result: Any) -> None:
        """Write one frame's outputs. `prompt_result` is from the segmenter's `find`, or None."""
        if not frame.index:  # a picture, or a video's first frame
            self._start_file(frame.source)
        self._add_label_map(frame, labels)
        self._add_overlay(frame, self._renderer.draw(frame.image, labels))
        self._add_row(frame, labels, prompt_result)
        self.frame_count += 1
        if prompt_result and prompt_result.existence is not None:
            self.max_existence = max(self.max_existence or 0.0, prompt_result.existence)

    def _start_file(self, source: InputFile) -> None:
        self._close_video()
        if source.is_video:  # an earlier video of this name may have been longer
            folder = self._job.label_map_path(source, 0).parent
            for old_label_map in folder.glob("[0-9]" * 6 + "*.png"):
                old_label_map.unlink()

    def _add_label_map(self, frame: InputFrame, labels: Pixels) -> None:
        picture = Image.fromarray(labels)
        picture.putpalette(self._palette.tobytes())
        with _open_new_file(self._job.label_map_path(frame.source, frame.index)) as file:
            picture.save(file, "PNG", compress_type=zlib.Z_RLE)  # fastest on large flat areas

    def _add_overlay(self, frame: InputFrame, picture: Pixels) -> None:
        if frame.timing is None:
            with _open_new_file(self._job.overlay_path(frame.source)) as file:
                Image.fromarray(picture).save(file, "JPEG", quality=JPEG_QUALITY)
            return
        if self._video is None:
            path = self._job.overlay_path(frame.source)
            self._video = VideoWriter(path, frame.timing, picture.shape)
        self._video.add(picture, frame.time, frame.duration)

    def _add_row(self, frame: InputFrame, labels: Pixels, prompt_result: Any) -> None:
        pixels = np.bincount(labels[labels > 0], minlength=len(self._palette))  # by label
        areas = {name: 100 * pixels[label] / labels.size for label, name in self._names.items()}
        if self._prompted:
            seen = list(areas) if prompt_result.present else []
        else:
            seen = [name for name, area in areas.items() if area >= MIN_SEEN_AREA]
        for name in seen:
            self.seen_counts[name] += 1
        seconds = f"{float(frame.time * frame.timing.time_base):.3f}" if frame.timing else None
        cells: list[object] = [frame.source.relative_path, frame.index, seconds, "; ".join(seen)]
        cells += [round(area, 3) for area in areas.values()]
        if self._prompted:
            cells.append(prompt_result.existence)
        self._table.add(cells)

    def _close_video(self) -> None:
        video, self._video = self._video, None
        if video:
            video.close()

    def close(self) -> None:
        with closing(self._table):
            self._close_video()
