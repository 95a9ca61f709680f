"""Reads pictures and videos one frame at a time, rotated upright."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from surg.data.checks.findings import BadFile, counted
from surg.data.readers.pictures import read_image
from surg.data.readers.video import open_video
from surg.data.store.frames import Pixels
from surg.inference.inputs import InputFile

DEFAULT_FRAME_RATE = Fraction(25)  # for a raw stream, which states none


@dataclass(frozen=True)
class VideoTiming:
    """A video's time base, frame rate and pixel aspect ratio, which its overlay keeps."""

    time_base: Fraction
    rate: Fraction
    pixel_aspect: Fraction | None
    frame_count: int  # as the file claims; 0 if it does not say


@dataclass(frozen=True)
class InputFrame:
    """A picture, or one frame of a video."""

    source: InputFile
    image: Pixels  # height × width × RGB
    # The rest is for frames of a video. Times are in ticks of its time base.
    index: int | None = None
    timing: VideoTiming | None = None
    time: int = 0
    duration: int = 0


def read_frames(source: InputFile) -> Iterator[InputFrame]:
    """Yield the frames of a picture or a video.

    Raises:
        BadFile: The file is damaged. A video first yields the frames that can be read.
    """
    if source.is_video:
        yield from _read_video(source)
    else:
        pixels = read_image(source.path).pixels
        yield InputFrame(source, np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)))


def _read_video(source: InputFile) -> Iterator[InputFrame]:
    # One converter for the whole video: setting it up takes longer than converting a frame.
    to_rgb = partial(VideoReformatter().reformat, format="rgb24", threads=1)
    timing = None
    first_pts = 0
    index = 0
    time = -1
    duration = 0
    is_damaged = False
    with open_video(source.path) as (container, stream):
        for frame in _decode_frames(container, stream):
            if frame is None or frame.is_corrupt:
                is_damaged = True
            if frame is None:
                continue
            quarter_turns = round(frame.rotation / 90) % 4
            if timing is None:
                timing = _read_timing(container, stream, sideways=quarter_turns % 2 == 1)
                first_pts = frame.pts or 0
            # A frame whose timestamp is missing or out of order follows the previous frame.
            stated_time = -1 if frame.pts is None else frame.pts - first_pts
            time = stated_time if stated_time > time else max(0, time + duration)
            duration = frame.duration or max(1, round(1 / timing.rate / timing.time_base))
            upright = np.rot90(to_rgb(frame).to_ndarray(), quarter_turns)
            image = np.ascontiguousarray(upright, np.uint8)
            yield InputFrame(source, image, index, timing, time, duration)
            index += 1
        if timing is None:
            raise BadFile(source.path, "has no frame that can be decoded. Copy it again.")
        decoded_seconds = (time + duration) * timing.time_base
        if is_damaged or _ends_early(container, stream, decoded_seconds):
            raise BadFile(
                source.path,
                f"is truncated or damaged; {counted(index, 'frame')} could be read. Copy it again.",
            )


def _decode_frames(container: Any, stream: Any) -> Iterator[Any]:
    """Yield the stream's frames, and None for each damaged packet.

    Decoding goes on after one, since it usually recovers at the next key frame.
    """
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            yield None
        if packet.is_corrupt:
            yield None


def _stated_seconds(container: Any, stream: Any) -> float:
    """Return the video's length according to its file, or 0 if the file does not say."""
    if container.format.name == "avi" and stream.frames and stream.average_rate:
        # FFmpeg shortens the duration of a truncated AVI file, but not its frame count.
        return float(stream.frames / stream.average_rate)
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if len(container.streams) == 1:  # else the container's length may be a longer sound track's
        return float((container.duration or 0) / av.time_base)
    return 0.0


def _ends_early(container: Any, stream: Any, decoded_seconds: Fraction) -> bool:
    """Return whether the video is shorter than its file says.

    FFmpeg raises no error at the end of a truncated file.
    """
    start_seconds = float((stream.start_time or 0) * stream.time_base)
    end_seconds = decoded_seconds + max(start_seconds, 0)  # some formats count the start time in
    four_frames = 4 / float(stream.guessed_rate or DEFAULT_FRAME_RATE)
    tolerance = max(0.5, four_frames)
    return end_seconds < _stated_seconds(container, stream) - tolerance


def _read_timing(container: Any, stream: Any, *, sideways: bool) -> VideoTiming:
    """Return the stream's timing. `sideways` says that its frames are rotated by a quarter turn."""
    stated_rate = stream.average_rate or stream.guessed_rate
    rate = _as_fraction(stated_rate) if stated_rate else DEFAULT_FRAME_RATE
    pixel_aspect = None
    if stream.sample_aspect_ratio:
        stored_aspect = _as_fraction(stream.sample_aspect_ratio)
        pixel_aspect = 1 / stored_aspect if sideways else stored_aspect
    return VideoTiming(
        time_base=_as_fraction(stream.time_base),
        rate=rate,
        pixel_aspect=pixel_aspect,
        frame_count=stream.frames or round(_stated_seconds(container, stream) * rate),
    )


def _as_fraction(ratio: Any) -> Fraction:
    return Fraction(ratio.numerator, ratio.denominator)
